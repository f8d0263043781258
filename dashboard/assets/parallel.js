// Parallel coordinates out of Plotly's plain shapes. Its own need WebGL, which holds the page up
// for seconds where there is no GPU.

const SHADES = 24;
const MAX_TICKS = 30;
const AXIS_COLOUR = "rgba(138,145,156,0.7)";
const LEFT_OUT_COLOUR = "rgba(138,145,156,0.15)";

function roundTicks(low, high) {
  if (!(high > low)) return [low];
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = power * [1, 2, 5, 10].find((factor) => 6 * factor * power >= high - low);
  const first = Math.ceil(low / step);
  return Array.from({ length: 7 }, (_, n) => (first + n) * step).filter((tick) => tick <= high);
}

// An axis, on which `height` gives a value's place from 0 to 1.
function scaled({ label, values, tickvals, ticktext }, place, all) {
  const sorted = Float64Array.from([...values, ...(tickvals ?? [])]).sort();
  const [low, high] = [sorted[0], sorted.at(-1)];
  const ticks = (tickvals ?? roundTicks(low, high))
    .map((tick, n) => [tick, ticktext?.[n] ?? String(Number(tick.toPrecision(14)))])
    .filter((_, n, { length }) => n % Math.ceil(length / MAX_TICKS) === 0);
  const room = Math.abs(low) || 1; // around a constant
  const [bottom, span] = high > low ? [low, high - low] : [low - room / 2, room];
  const height = (value) => (value - bottom) / span;
  const valueAt = (fraction) => bottom + fraction * span;
  const x = place / (all.length - 1);
  return { key: `${place} ${label}`, label, values, ticks, x, height, valueAt };
}

// The scale's colours are evenly spaced.
function shade(scale, fraction) {
  const at = Math.min(Math.floor(fraction * (scale.length - 1)), scale.length - 2);
  const part = fraction * (scale.length - 1) - at;
  const [from, to] = [at, at + 1].map((n) => scale[n][1].match(/\w\w/g).map((h) => parseInt(h, 16)));
  return `rgb(${from.map((byte, n) => Math.round(byte + part * (to[n] - byte)))})`;
}

// One path for all the runs of a colour, after one for those that a drag has left out.
function runShapes(axes, scale, picked) {
  const paths = new Map([[LEFT_OUT_COLOUR, new Set()]]);
  const shades = Array.from({ length: SHADES + 1 }, (_, n) => shade(scale, n / SHADES));
  const result = axes.at(-1);
  result.values.forEach((value, run) => {
    const isPicked = axes.every(({ key, values }) => {
      const [from, to] = picked[key] ?? [-Infinity, Infinity];
      return from <= values[run] && values[run] <= to;
    });
    const colour = isPicked ? shades[Math.round(SHADES * result.height(value))] : LEFT_OUT_COLOUR;
    const points = axes.map(({ x, height, values }) => `${x},${height(values[run]).toFixed(4)}`);
    if (!paths.has(colour)) paths.set(colour, new Set());
    points.slice(1).forEach((point, n) => paths.get(colour).add(`M${points[n]}L${point}`));
  });
  const used = [...paths].filter(([, lines]) => lines.size);
  return used.map(([colour, lines]) => shape([...lines].join(""), colour, 1));
}

function shape(path, color, width) {
  return { type: "path", path, xref: "paper", yref: "paper", layer: "below", line: { color, width } };
}

function axisShapes({ key, x, height }, picked) {
  const line = shape(`M${x},0V1`, AXIS_COLOUR, 1);
  if (!picked[key]) return [line];
  const [from, to] = picked[key].map((value) => Math.min(Math.max(height(value), 0), 1));
  return [line, shape(`M${x},${from}V${to}`, "#2b83c6", 6)];
}

function texts(points, textposition, textfont) {
  const [x, y, text] = [0, 1, 2].map((part) => points.map((point) => point[part]));
  return { type: "scatter", mode: "text", x, y, text, textposition, textfont, cliponaxis: false };
}

// A strip over each axis. A drag along it picks out runs, and a click lets them all in again.
function addGrips(plot, axes, { l, r, t, b }, redraw) {
  axes.forEach(({ key, x, valueAt }, place) => {
    const grip = plot.querySelectorAll(".grip")[place] ?? append(plot, "div", { className: "grip" });
    grip.style.inset = `${t}px auto ${b}px calc(${l}px + ${x} * (100% - ${l + r}px))`;
    const valueUnder = ({ clientY }) => {
      const { bottom, height } = grip.getBoundingClientRect();
      return valueAt((bottom - clientY) / height);
    };
    grip.onpointerdown = (event) => {
      grip.setPointerCapture(event.pointerId);
      grip.start = { y: event.clientY, value: valueUnder(event) };
    };
    grip.onpointermove = grip.onpointerup = (event) => {
      if (!grip.hasPointerCapture(event.pointerId)) return;
      const ends = [grip.start.value, valueUnder(event)].sort((one, other) => one - other);
      plot.picked[key] = Math.abs(event.clientY - grip.start.y) > 2 ? ends : undefined;
      redraw();
    };
  });
  for (const grip of [...plot.querySelectorAll(".grip")].slice(axes.length)) grip.remove();
}

function withoutWebGL(plot, { data: [trace], layout }, redraw) {
  const { dimensions, line, labelfont, tickfont } = trace;
  const [axes, picked] = [dimensions.map(scaled), (plot.picked ??= {})];
  addGrips(plot, axes, layout.margin, redraw);
  const labels = axes.map(({ x, label }) => [x, 1, `${label}<br>\u2002`]);
  const ticks = axes.flatMap(({ x, ticks, height }) =>
    ticks.map(([value, text]) => [x, height(value), `${text}\u2002`]),
  );
  const shapes = [
    ...runShapes(axes, line.colorscale, picked),
    ...axes.flatMap((axis) => axisShapes(axis, picked)),
  ];
  const fixed = () => ({ range: [0, 1], visible: false, fixedrange: true });
  const still = { showlegend: false, hovermode: false, dragmode: false };
  return {
    data: [
      { dimensions, ...texts(labels, "top center", labelfont) },
      texts(ticks, "middle left", tickfont),
    ],
    layout: { ...layout, ...still, shapes, xaxis: fixed(), yaxis: fixed() },
  };
}

