// Refreshes the page at intervals, but only while it is visible and idle. Streamlit's own timer
// also fires while a click is being answered, and then brings back the URL from before it.

const BUSY = '[data-test-script-state="running"], [data-test-script-state="rerunRequested"]';
const TICK_MS = 500;
const INPUT = ["pointerup", "keydown"];

function canonical(pairs) {
  const given = pairs.filter(([name, value]) => value && !name.startsWith("embed"));
  return [...new Set(given.map((pair) => JSON.stringify(pair)))].sort().join();
}

export default function ({ parentElement, data, setTriggerValue }) {
  parentElement.stop?.();
  let refreshed = Date.now();
  let idleTicks = 0;
  // A click is on its way for a while before the page says that it is busy.
  const resetIdle = () => (idleTicks = 0);
  const timer = setInterval(() => {
    if (document.hidden || document.querySelector(BUSY)) return resetIdle();
    if (++idleTicks < 3) return;
    const drawn = canonical(data.drawn);
    const wanted = canonical([...new URLSearchParams(location.search)]);
    const mismatch = drawn !== wanted && `${drawn} ${wanted}`;
    if (mismatch && mismatch !== parentElement.mismatch) {
      // Requests crossed, and an older one was answered last.
      dispatchEvent(new PopStateEvent("popstate"));
      resetIdle();
    } else if (Date.now() - refreshed >= data.seconds * 1000) {
      refreshed = Date.now();
      document.body.classList.add("unasked");
      setTriggerValue("due", true);
    }
    parentElement.mismatch = mismatch;
  }, TICK_MS);
  for (const kind of INPUT) addEventListener(kind, resetIdle, true);
  return (parentElement.stop = () => {
    clearInterval(timer);
    for (const kind of INPUT) removeEventListener(kind, resetIdle, true);
  });
}

// The bar that shows a slow answer is for what the visitor asked, and not for a refresh.
if (!window.trackerAsked) {
  window.trackerAsked = () => document.body.classList.remove("unasked");
  for (const kind of [...INPUT, "popstate"]) addEventListener(kind, window.trackerAsked, true);
}
