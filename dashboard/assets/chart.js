// Draws a Plotly figure in place, and puts zooms, clicks and hidden lines into the URL.

function plotly(source) {
  window.trackerPlotly ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: source });
    script.onload = () => resolve(window.Plotly);
    script.onerror = (error) => {
      window.trackerPlotly = undefined;
      reject(error);
    };
    document.head.append(script);
  });
  return window.trackerPlotly;
}

function listen(plot) {
  plot.on("plotly_relayout", (change) => {
    if (!plot.options.zoom) return;
    const edges = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (change["xaxis.autorange"]) go(location.href, { from: null, to: null });
    else if (edges.some((edge) => edge !== undefined)) {
      const [from, to] = plot.layout.xaxis.range.map((edge) => Math.round(edge * 100) / 100);
      go(location.href, { from, to });
    }
  });
  plot.on("plotly_click", ({ points }) => {
    const { click } = plot.options;
    if (click) go(click, { step: points[0].customdata ?? Math.round(points[0].x) });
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

export default function ({ parentElement, data }) {
  let plot = parentElement.querySelector(".chart");
  if (!plot) {
    parentElement.classList.add("tracker");
    plot = parentElement.appendChild(document.createElement("div"));
    plot.className = "chart";
  }
  plot.style.height = `${data.height}px`;
  plot.options = data;
  plotly(data.library).then((Plotly) => {
    const { figure, config, hidden } = plot.options;
    const source = figure + JSON.stringify(hidden);
    if (plot.source === source || !plot.isConnected) return;
    const first = !plot.source;
    plot.source = source;
    const { data, layout } = JSON.parse(figure);
    for (const trace of data) if (hidden.includes(trace.name)) trace.visible = "legendonly";
    layout.legend = { ...layout.legend, uirevision: JSON.stringify(hidden) };
    Plotly.react(plot, { data, layout, config });
    if (first) listen(plot);
  });
  return () => {
    window.Plotly?.purge(plot);
    plot.source = undefined;
  };
}
