// A piece of a page that is HTML.

export default function ({ parentElement, data }) {
  const root =
    parentElement.querySelector(".tracker") ?? append(parentElement, "div", { className: "tracker" });
  fill(root, data.html);
  if (data.library) plotly(data.library);
  const catchUp = () => show(root);
  root.addEventListener("scroll", catchUp, true);
  document.addEventListener("selectionchange", catchUp);
  return () => {
    root.removeEventListener("scroll", catchUp, true);
    document.removeEventListener("selectionchange", catchUp);
  };
}
