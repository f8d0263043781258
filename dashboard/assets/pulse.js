// Asks for news at intervals, but only while the page is in view and at rest. Streamlit's own timer
// also fires while a click is being answered, and then brings back the address from before it.

const BUSY = '[data-test-script-state="running"], [data-test-script-state="rerunRequested"]';

export default function ({ parentElement, data, setTriggerValue }) {
  clearInterval(parentElement.timer);
  parentElement.timer = setInterval(() => {
    if (!document.hidden && !document.querySelector(BUSY)) setTriggerValue("beat", true);
  }, data.seconds * 1000);
  return () => clearInterval(parentElement.timer);
}
