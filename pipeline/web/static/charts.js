// Draws each element's `data-chart` with Plotly, which is loaded only by pages that have one.
const dark = matchMedia("(prefers-color-scheme: dark)");
let library;

function loadPlotly() {
  return (library ??= new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: "library/plotly.js", onload: resolve });
    document.head.append(script);
  }));
}

function layoutOf(chart) {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
  const values = chart.traces.flatMap((trace) => trace.y).filter((value) => value !== null);
  // Whole steps for a count that hardly moves, and not 200.5 nodes.
  const isNarrow = values.every(Number.isInteger) && Math.max(...values) - Math.min(...values) < 5 && !chart.stacked;
  return {
    height: 220,
    margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: colour("quiet"), family: "system-ui, sans-serif", size: 11 },
    colorway: ["blue", "amber", "violet", "green", "red", "teal", "pink", "quiet"].map(colour),
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("ink") } },
    barmode: chart.stacked ? "stack" : "group",
    uirevision: chart.key, // A zoom outlasts updates.
    xaxis: chart.time
      ? { ...axis, type: "date", range: chart.span?.map(utc), hoverformat: "%Y-%m-%d %H:%M:%S", nticks: 6 }
      : { ...axis, showgrid: false, showticklabels: false },
    yaxis: chart.percent
      ? { ...axis, range: [0, Math.max(100, ...values)], ticksuffix: "%", fixedrange: true }
      : { ...axis, fixedrange: true, rangemode: "nonnegative", dtick: isNarrow ? 1 : undefined },
  };
}

// Plotly would show a number in the browser's own zone.
const utc = (ms) => new Date(ms).toISOString().slice(0, -1);

function openDecision({ points }) {
  const id = points.find((point) => point.customdata)?.customdata;
  if (id) location.assign(`decision?${new URLSearchParams({ id })}`);
}

async function draw(holder) {
  const wanted = holder.dataset.chart + dark.matches;
  // Drawing again would take the tooltip away from under the pointer.
  if (holder.drawn === wanted || (holder.drawn && holder.matches(":hover") && matchMedia("(hover: hover)").matches)) return;
  holder.drawn = wanted;
  const chart = JSON.parse(holder.dataset.chart);
  if (!chart.traces.some((trace) => trace.y.some((value) => value !== null))) {
    holder.replaceChildren(Object.assign(document.createElement("p"), { className: "quiet", textContent: "Nothing to show yet." }));
    return;
  }
  await loadPlotly();
  // Plotly gets an element of its own, since updates reset the holder's attributes.
  const isNew = !holder.querySelector(".js-plotly-plot");
  if (isNew) holder.replaceChildren(document.createElement("div"));
  const traces = chart.traces.map((trace) => (chart.time ? { ...trace, x: trace.x.map(utc) } : trace));
  const plot = await Plotly.react(holder.firstChild, traces, layoutOf(chart), { displayModeBar: false, responsive: true });
  if (isNew) plot.on("plotly_click", openDecision);
}

export function drawCharts() {
  document.querySelectorAll("[data-chart]").forEach(draw);
}

dark.addEventListener("change", drawCharts);
