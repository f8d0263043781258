// A card that draws a Plotly figure in place, and puts zooms, clicks and hidden lines into the URL.

// Charts take turns, those in sight first. The browser paints and answers clicks in between.
const waiting = new Set();
const isInSight = (plot) => plot.getBoundingClientRect().top < innerHeight;

function enqueue(plot) {
  if (!waiting.size) setTimeout(drawNext);
  waiting.add(plot);
}

function drawNext() {
  const plot = [...waiting].find(isInSight) ?? [...waiting][0];
  waiting.delete(plot);
  if (waiting.size) setTimeout(drawNext);
  if (plot.isConnected) draw(plot);
  plot.ariaBusy = "false";
}

function draw(plot) {
  const { figure, config, hidden, isSweep } = plot.options;
  const isPutOff = plot.watcher && !(plot.wasSeen ||= isInSight(plot));
  const source = figure + JSON.stringify([hidden, isPutOff, plot.picked]);
  if (plot.source === source) return;
  const first = !plot.source;
  plot.source = source;
  const given = JSON.parse(figure);
  if (isPutOff) given.data = [];
  const redraw = () => enqueue(plot);
  const { data, layout } = isSweep && !isPutOff ? withoutWebGL(plot, given, redraw) : given;
  for (const trace of data) if (hidden.includes(trace.name)) trace.visible = "legendonly";
  layout.legend = { ...layout.legend, uirevision: JSON.stringify(hidden) };
  // A finger scrolls the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  Plotly.react(plot, { data, layout, config });
  if (first) listen(plot);
}

// To a thousandth of the range, which may be of tokens or of learning rates.
function rounded([from, to]) {
  const digits = 3 - Math.floor(Math.log10(Math.abs(to - from)));
  return [from, to].map((edge) => Number(edge.toFixed(Math.min(Math.max(digits, 0), 100))));
}

// With its title, and in the page's colours, which the chart itself takes from the style sheet.
function saveImage(plot) {
  const { title, file } = plot.options;
  const { color } = getComputedStyle(plot);
  const background = getComputedStyle(document.querySelector(".stApp")).backgroundColor;
  const layout = structuredClone(plot.layout);
  layout.paper_bgcolor = background;
  layout.font = { ...layout.font, color, family: "sans-serif" };
  layout.title = { text: title, x: 0.01, y: 1, yanchor: "top", pad: { t: 10 }, font: { size: 16 } };
  layout.margin = { ...layout.margin, t: (layout.margin?.t ?? 0) + 20 };
  if (layout.showlegend) layout.legend = { orientation: "v", x: 1.01, y: 1, yanchor: "top" };
  const size = { width: 1000, height: Math.max(plot.options.height, 480), scale: 2 };
  Plotly.downloadImage({ data: plot.data, layout }, { format: "png", filename: file, ...size });
}

function listen(plot) {
  plot.on("plotly_relayout", (change) => {
    if (!plot.options.zoom) return;
    const edges = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (change["xaxis.autorange"]) go(location.href, { from: null, to: null, along: null });
    else if (edges.some((edge) => edge !== undefined)) {
      const [from, to] = rounded(plot.layout.xaxis.range);
      go(location.href, { from, to, along: plot.layout.meta?.axis });
    }
  });
  // Plotly takes a finger that scrolled the page for a click too.
  const place = () => JSON.stringify(plot.getBoundingClientRect());
  plot.onpointerdown = () => (plot.pressedAt = place());
  plot.on("plotly_click", ({ points, event }) => {
    if (event?.type === "touchstart" && plot.pressedAt !== place()) return;
    const { click } = plot.options;
    const [{ x, y, customdata, data }] = points;
    // A map's trace may name, for each of its rows, more parameters to set.
    if (click) go(click, { step: customdata ?? Math.round(x), ...data.meta?.rows?.[y] });
  });
  plot.on("plotly_restyle", ([change]) => {
    if (!("visible" in change)) return;
    const hide = new Set(new URLSearchParams(location.search).getAll("hide"));
    for (const { name, visible } of plot.data) {
      if (name && visible === "legendonly") hide.add(name);
      else hide.delete(name);
    }
    go(location.href, { hide: [...hide] });
  });
}

function saveTable(plot) {
  const { href, download } = plot.options.csv;
  Object.assign(document.createElement("a"), { href, download }).click();
}

function build(parent) {
  const card = append(parent, "div", { className: "tracker chart-card" });
  append(card, "div", { className: "chart-title" });
  const plot = append(card, "div", { className: "chart" });
  append(card, "div", { className: "remarks" });
  const buttons = append(card, "div", { className: "save" });
  const add = (textContent, title, save) =>
    append(buttons, "button", { textContent, title, onclick: () => save(plot) });
  add("PNG", "Download as an image", saveImage);
  add("CSV", "Download the values", saveTable);
  return card;
}

export default function ({ parentElement, data }) {
  const card = parentElement.querySelector(".chart-card") ?? build(parentElement);
  const [heading, plot, remarks] = card.children;
  card.classList.toggle("wide", data.wide);
  fill(heading, data.heading);
  fill(remarks, data.remarks);
  plot.style.height = `${data.height}px`;
  plot.options = data;
  const drawSoon = () => {
    plot.ariaBusy = "true";
    plotly(data.library).then(() => enqueue(plot));
  };
  // It has a line for each run, and mostly lies far down the page.
  if (data.isSweep) (plot.watcher ??= new IntersectionObserver(drawSoon)).observe(plot);
  drawSoon();
  return () => {
    plot.watcher?.disconnect();
    window.Plotly?.purge(plot);
    plot.source = undefined;
  };
}
