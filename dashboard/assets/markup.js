// Shows HTML built by tracker.render.figures.markup, whose links and tick boxes change the URL.

// Changing only what differs keeps scroll positions, open sections and a click in progress.
function update(shown, wanted) {
  const fresh = [...wanted.childNodes];
  fresh.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else {
      for (const { name } of [...old.attributes]) {
        if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      // A section stays as the reader left it, until the page asks for something else.
      if (old.sentOpen !== node.sentOpen) old.open = old.sentOpen = node.sentOpen;
      update(old, node);
    }
  });
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
}

// Whether someone has scrolled back in a log, or selected some of it.
function isBeingRead(log) {
  const selection = getSelection();
  return log.scrollTop < -2 || (!selection.isCollapsed && log.contains(selection.anchorNode));
}

function show(root) {
  if (root.source === root.wanted) return;
  const wanted = document.createElement("template");
  wanted.innerHTML = root.wanted;
  const [before, after] = [root, wanted.content].map((side) => side.querySelector("[data-view]"));
  const isSameView = before && before.dataset.view === after?.dataset.view;
  if (isSameView && isBeingRead(before)) return;
  root.source = root.wanted;
  for (const section of wanted.content.querySelectorAll("details")) section.sentOpen = section.open;
  update(root, wanted.content);
  // The URL is ahead of an answer that was on its way while a box was ticked.
  const params = new URLSearchParams(location.search);
  for (const box of root.querySelectorAll("input")) {
    box.checked = params.getAll(box.name).includes(box.value);
  }
  if (after && !isSameView) {
    const [log, marked] = ["[data-view]", ".marked"].map((one) => root.querySelector(one));
    log.scrollTop = 0;
    if (marked) log.scrollTop = middle(marked) - middle(log);
  }
}

function middle(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return (top + bottom) / 2;
}

function fill(root, html) {
  root.wanted = html;
  show(root);
  root.onclick = (event) => {
    const link = event.target.closest("a[href]:not([download])");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.href);
  };
  root.onchange = ({ target: { name, value, checked } }) => {
    const others = new URLSearchParams(location.search).getAll(name).filter((one) => one !== value);
    go(location.href, { [name]: checked ? [...others, value] : others });
  };
}

function append(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

