// Draws the charts with uPlot. They share one range of steps.
"use strict";

const SMOOTHED_POINTS = 50;
const CHART_HEIGHT_PIXELS = { rewards: 200, health: 150 };
const AXIS = { stroke: "#5b6470", grid: { stroke: "#e6e8eb", width: 1 }, ticks: { show: false } };
const STEP_TICKS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const controls = byId("chart-controls");
const allLines = data.charts.flatMap((chart) => chart.lines);
const wholeRun = { min: 0, max: Math.max(1, ...allLines.map((line) => line.steps.at(-1))) };
const drawn = []; // { chart, figure, plot }

function movingMean(values) {
  const reach = Math.ceil(values.length / SMOOTHED_POINTS / 2);
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, index) => {
    const [start, end] = [Math.max(0, index - reach), Math.min(values.length, index + reach + 1)];
    return (sums[end] - sums[start]) / (end - start);
  });
}

// A line is one series in the legend, and companions that show and hide with it: its smoothed copy or its interval.
function seriesOf(line, number, lines) {
  const { steps, values, intervals, colour } = line;
  const smoothed = !intervals && values.length > SMOOTHED_POINTS;
  // uPlot copies its options, so lines are told apart by number.
  const shared = { line: { ...line, number }, spanGaps: true, label: line.name, stroke: colour, points: { show: false } };
  const companion = (numbers, options) => ({ ...shared, class: "companion", table: [steps, numbers], ...options });
  const main = {
    ...shared,
    table: [steps, values],
    stroke: smoothed ? colour + (lines.length > 4 ? "14" : "40") : colour,
    width: smoothed ? 1 : 1.5,
    dash: intervals && [5, 3],
    points: { show: Boolean(intervals) || values.length < 10, size: 6, fill: colour, stroke: colour },
    value: (plot, value, _, index) => {
      if (value == null) return "–";
      const step = plot.data[0][index];
      const ends = intervals?.[steps.indexOf(step)]?.map((end) => end.toFixed(3));
      const elsewhere = step !== plot.data[0][plot.cursor.idx];
      return `${value}${ends ? ` (${ends.join(" to ")})` : ""}${elsewhere ? ` at step ${step}` : ""}`;
    },
  };
  if (smoothed) return [main, companion(movingMean(values), { width: 1.8 })];
  const end = (side) => companion(intervals.map((ends, index) => ends?.[side] ?? values[index]), { width: 0, side });
  return intervals ? [main, end(1), end(0)] : [main];
}

// Not every line has a value at every step, so each shows its nearest.
function nearestValue(plot, seriesIndex, index) {
  const [steps, values] = [plot.data[0], plot.data[seriesIndex]];
  let [left, right] = [index, index];
  while (left >= 0 && values[left] == null) left--;
  while (right < values.length && values[right] == null) right++;
  if (left < 0 || right === values.length) return left < 0 ? Math.min(right, values.length - 1) : left;
  return steps[index] - steps[left] <= steps[right] - steps[index] ? left : right;
}

function markBest(plot) {
  for (const { line, show, class: companion } of plot.series.slice(1)) {
    const index = line.steps.indexOf(line.best_step);
    const { min, max } = plot.scales.x;
    if (companion || !show || index < 0 || line.best_step < min || line.best_step > max) continue;
    plot.ctx.save();
    const font = `${22 * uPlot.pxRatio}px sans-serif`;
    Object.assign(plot.ctx, { font, fillStyle: line.colour, textAlign: "center", textBaseline: "middle" });
    plot.ctx.fillText("★", plot.valToPos(line.best_step, "x", true), plot.valToPos(line.values[index], "y", true));
    plot.ctx.restore();
  }
}

function showLines(plot, isMeant, show) {
  plot.series.forEach((series, index) => {
    if (index && isMeant(series.line) && series.show !== show) plot.setSeries(index, { show }, false);
  });
}

function matchCompanions(plot, index) {
  const { number } = plot.series[index].line;
  const main = plot.series.find((series) => series.line?.number === number);
  showLines(plot, (line) => line.number === number, main.show);
}

function zoom({ min, max }) {
  [controls.elements.first.value, controls.elements.last.value] = [Math.ceil(min), Math.floor(max)];
  for (const { plot } of drawn) {
    if (plot.scales.x.min !== min || plot.scales.x.max !== max) plot.setScale("x", { min, max });
  }
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  const [min, max] = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
  plot.setSelect({ width: 0, height: 0 }, false);
  if (width > 0) zoom({ min, max });
}

const tickText = (value) => {
  const extreme = value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e5);
  const rounded = Number(value.toPrecision(5));
  return extreme ? rounded.toExponential() : String(rounded);
};

// uPlot would centre a flat line, and so draw a share of 1 on an axis that ends at 2.
function valueRange(_, low, high) {
  if (!low && !high) return [0, 1];
  return low === high ? [Math.min(0, low), Math.max(0, high)] : uPlot.rangeNum(low, high, 0.1, true);
}

function drawChart(chart) {
  const holder = element("div", "plot");
  const note = element("span", "quiet", chart.note);
  const figure = element("figure", "chart", element("figcaption", "", element("b", "", chart.title), note), holder);
  byId(chart.kind).append(figure);
  const series = chart.lines.flatMap(seriesOf);
  const height = CHART_HEIGHT_PIXELS[chart.kind];
  const options = {
    width: 300,
    height,
    padding: [12, 22, 0, 0],
    scales: {
      x: { time: false, ...wholeRun },
      y: { range: valueRange },
    },
    axes: [
      { ...AXIS, size: 26, incrs: STEP_TICKS, grid: { show: false } },
      { ...AXIS, size: 52, space: 28, values: (_, ticks) => ticks.map(tickText) },
    ],
    series: [{ label: "step", value: (_, step) => step ?? "–" }, ...series],
    bands: series.flatMap(({ side, line }, index) =>
      side === 1 ? [{ series: [index + 1, index + 2], fill: `${line.colour}22` }] : [],
    ),
    legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].line.colour } },
    cursor: {
      y: false,
      dataIdx: nearestValue,
      drag: { setScale: false, dist: 5 },
      bind: { dblclick: () => () => zoom(wholeRun) },
      points: { size: (plot, index) => (plot.series[index].class ? 0 : 7) },
    },
    hooks: {
      draw: [markBest],
      setSelect: [zoomToSelection],
      setSeries: [matchCompanions],
    },
  };
  const plot = new uPlot(options, uPlot.join(series.map(({ table }) => table)), holder);
  new ResizeObserver(() => holder.clientWidth && plot.setSize({ width: holder.clientWidth, height })).observe(holder);
  drawn.push({ chart, figure, plot });
}

function domainSwitch(domain) {
  const box = Object.assign(element("input"), { type: "checkbox", checked: true });
  box.addEventListener("change", () => {
    for (const { chart, figure, plot } of drawn) {
      if (chart.domain === domain) figure.hidden = !box.checked;
      showLines(plot, (line) => line.domain === domain, box.checked);
    }
  });
  return element("label", "", box, isolated(domain));
}

byId("curves").hidden = !data.charts.length;
data.charts.forEach(drawChart);
const chartDomains = data.charts.map((chart) => chart.domain).filter(Boolean);
if (chartDomains.length > 1) controls.append(...chartDomains.map(domainSwitch));
controls.elements.whole.addEventListener("click", () => zoom(wholeRun));
for (const input of [controls.elements.first, controls.elements.last]) {
  input.addEventListener("change", () => {
    const [min, max] = [controls.elements.first.valueAsNumber, controls.elements.last.valueAsNumber];
    if (min < max) zoom({ min, max });
  });
}
zoom(wholeRun);
