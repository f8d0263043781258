// Asks for news at intervals, but only while the page is in view and at rest. Streamlit's own timer
// also fires while a click is being answered, and then brings back the address from before it.

const BUSY = '[data-test-script-state="running"], [data-test-script-state="rerunRequested"]';
const TICK_MS = 500;
const INPUT = ["pointerup", "keydown"];

function spelled(pairs) {
  const given = pairs.filter(([name, value]) => value && !name.startsWith("embed"));
  return [...new Set(given.map((pair) => JSON.stringify(pair)))].sort().join();
}

export default function ({ parentElement, data, setTriggerValue }) {
  parentElement.stop?.();
  let beaten = Date.now();
  let rested = 0;
  // A click is on its way for a while before the page says that it is busy.
  const stir = () => (rested = 0);
  const timer = setInterval(() => {
    if (document.hidden || document.querySelector(BUSY)) return stir();
    if (++rested < 3) return;
    const drawn = spelled(data.drawn);
    const wanted = spelled([...new URLSearchParams(location.search)]);
    const mismatch = drawn !== wanted && `${drawn} ${wanted}`;
    if (mismatch && mismatch !== parentElement.mismatch) {
      // Requests crossed, and an older one was answered last.
      dispatchEvent(new PopStateEvent("popstate"));
      stir();
    } else if (Date.now() - beaten >= data.seconds * 1000) {
      beaten = Date.now();
      setTriggerValue("beat", true);
    }
    parentElement.mismatch = mismatch;
  }, TICK_MS);
  for (const kind of INPUT) addEventListener(kind, stir, true);
  return (parentElement.stop = () => {
    clearInterval(timer);
    for (const kind of INPUT) removeEventListener(kind, stir, true);
  });
}
