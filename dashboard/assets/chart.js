// Draws a Plotly figure in place, and puts zooms and clicks into the address.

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
    const { click, offset } = plot.options;
    if (click) go(click, { step: Math.round(points[0].x) - offset });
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
    const { figure, config } = plot.options;
    if (plot.source === figure || !plot.isConnected) return;
    const first = !plot.source;
    plot.source = figure;
    Plotly.react(plot, { ...JSON.parse(figure), config });
    if (first) listen(plot);
  });
  return () => {
    window.Plotly?.purge(plot);
    plot.source = undefined;
  };
}
