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

