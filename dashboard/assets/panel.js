// Shows HTML built by tracker.figures.markup, whose links and tick boxes change the address.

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
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      update(old, node);
    }
  });
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
}

export default function ({ parentElement, data }) {
  let root = parentElement.querySelector(".tracker");
  if (!root) {
    root = parentElement.appendChild(document.createElement("div"));
    root.className = "tracker";
  }
  if (root.source !== data.html) {
    root.source = data.html;
    const wanted = document.createElement("template");
    wanted.innerHTML = data.html;
    update(root, wanted.content);
    for (const box of root.querySelectorAll("input")) box.checked = box.defaultChecked;
  }
  root.onclick = (event) => {
    const link = event.target.closest("a[href]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.href);
  };
  root.onchange = ({ target }) => {
    const ticked = [...root.querySelectorAll("input:checked")].map((box) => box.value);
    go(location.href, { [target.name]: ticked });
  };
}
