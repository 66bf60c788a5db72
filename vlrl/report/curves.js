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
    const start = Math.max(0, index - reach);
    const end = Math.min(values.length, index + reach + 1);
    return (sums[end] - sums[start]) / (end - start);
  });
}

function legendValue(line, plot, value, index) {
  if (value == null) return "–";
  const step = plot.data[0][index];
  let text = String(value);
  const interval = line.intervals?.[line.steps.indexOf(step)];
  if (interval) text += ` (${interval[0].toFixed(3)} to ${interval[1].toFixed(3)})`;
  if (step !== plot.data[0][plot.cursor.idx]) text += ` at step ${step}`;
  return text;
}

// A line is one series in the legend, and companions that show and hide with it: its smoothed copy or its interval.
function seriesOf(line, number, lines) {
  const { steps, values, intervals, colour } = line;
  // uPlot copies its options, so lines are told apart by number.
  const shared = { line: { ...line, number }, spanGaps: true, label: line.name, stroke: colour };
  const companion = (numbers) => ({ ...shared, class: "companion", table: [steps, numbers], points: { show: false } });
  const main = {
    ...shared,
    table: [steps, values],
    width: 1.5,
    points: { show: Boolean(intervals) || values.length < 10, size: 6, fill: colour, stroke: colour },
    value: (plot, value, _, index) => legendValue(line, plot, value, index),
  };
  if (intervals) {
    const lows = intervals.map((interval, index) => interval?.[0] ?? values[index]);
    const highs = intervals.map((interval, index) => interval?.[1] ?? values[index]);
    return [
      { ...main, dash: [5, 3] },
      { ...companion(highs), width: 0, startsBand: true },
      { ...companion(lows), width: 0 },
    ];
  }
  if (values.length <= SMOOTHED_POINTS) return [main];
  const opacity = lines.length > 4 ? "14" : "40";
  return [
    { ...main, stroke: colour + opacity, width: 1 },
    { ...companion(movingMean(values)), width: 1.8 },
  ];
}

// uPlot numbers the series from 1, since its first is the steps.
function bandsOf(series) {
  const bands = [];
  for (const [index, { startsBand, line }] of series.entries()) {
    if (startsBand) bands.push({ series: [index + 1, index + 2], fill: `${line.colour}22` });
  }
  return bands;
}

// Not every line has a value at every step, so each shows its nearest.
function nearestValue(plot, seriesIndex, index) {
  const steps = plot.data[0];
  const values = plot.data[seriesIndex];
  let left = index;
  let right = index;
  while (left >= 0 && values[left] == null) left--;
  while (right < values.length && values[right] == null) right++;
  if (left < 0) return Math.min(right, values.length - 1);
  if (right === values.length) return left;
  return steps[index] - steps[left] <= steps[right] - steps[index] ? left : right;
}

function markBest(plot) {
  const { min, max } = plot.scales.x;
  for (const { line, show, class: companion } of plot.series.slice(1)) {
    const index = line.steps.indexOf(line.best_step);
    const isInView = index >= 0 && min <= line.best_step && line.best_step <= max;
    if (companion || !show || !isInView) continue;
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
  controls.elements.first.value = Math.ceil(min);
  controls.elements.last.value = Math.floor(max);
  controls.elements.problem.value = "";
  for (const { plot } of drawn) {
    if (plot.scales.x.min !== min || plot.scales.x.max !== max) plot.setScale("x", { min, max });
  }
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  const min = Math.floor(plot.posToVal(left, "x"));
  const max = Math.ceil(plot.posToVal(left + width, "x"));
  plot.setSelect({ width: 0, height: 0 }, false);
  if (width > 0) zoom({ min, max });
}

function zoomToTypedRange() {
  const { first, last, problem } = controls.elements;
  const min = first.value ? first.valueAsNumber : wholeRun.min;
  const max = last.value ? last.valueAsNumber : wholeRun.max;
  const outside = `The run has only steps ${wholeRun.min} to ${wholeRun.max}.`;
  if (min >= wholeRun.max || max <= wholeRun.min) {
    problem.value = outside;
  } else if (min >= max) {
    problem.value = "The first step must be below the last.";
  } else {
    zoom({ min: Math.max(min, wholeRun.min), max: Math.min(max, wholeRun.max) });
    if (min < wholeRun.min || max > wholeRun.max) problem.value = outside;
  }
}

function tickText(value) {
  const isExtreme = value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e5);
  const rounded = Number(value.toPrecision(5));
  return isExtreme ? rounded.toExponential() : String(rounded);
}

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
    bands: bandsOf(series),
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
  new ResizeObserver(() => {
    // The holder also grows when its legend wraps, which needs no new drawing.
    if (holder.clientWidth && holder.clientWidth !== plot.width) plot.setSize({ width: holder.clientWidth, height });
  }).observe(holder);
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
controls.elements.first.addEventListener("change", zoomToTypedRange);
controls.elements.last.addEventListener("change", zoomToTypedRange);
zoom(wholeRun);
