// Loads plotly.js, once.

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

