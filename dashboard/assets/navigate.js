// Moves to another URL without a reload, as the browser's back and forward buttons do.
// `st.switch_page` would add two entries to the history, and under load can lose the parameters.

function go(href, changes = {}) {
  const url = new URL(href, location.href);
  for (const [name, values] of Object.entries(changes)) {
    url.searchParams.delete(name);
    for (const value of [values ?? []].flat()) url.searchParams.append(name, value);
  }
  if (url.href === location.href) return;
  history.pushState({}, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

// The menu goes the same way. Streamlit's own would first empty the URL that Back returns to.
if (!window.trackerMenu) {
  window.trackerMenu = (event) => {
    const link = event.target.closest?.('a[data-testid*="Nav"][data-testid$="Link"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    go(link.href);
  };
  addEventListener("click", window.trackerMenu, true);
}

