// A tensor's histogram, and a metric's curve.

const LEVELS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const MOST_POINTS = 120;

/** Each character of `bins` is the square root of a count. No bin that has any is invisible. */
function histogram(bins, height) {
  const bars = [...bins].map((character, i) => {
    const level = LEVELS.indexOf(character) / (LEVELS.length - 1);
    return level ? `M${i} ${height}v${-Math.max(1, height * level ** 2)}h.86V${height}z` : "";
  });
  const box = { viewBox: `0 0 ${bins.length} ${height}`, preserveAspectRatio: "none" };
  return el(
    "svg",
    { ...box, width: "100%", height, role: "img", "aria-label": "Histogram" },
    el("path.bins", { d: bars.join("") }),
  );
}

/** Returns a few round numbers between two others. */
function ticks(low, high) {
  if (!(high > low && Number.isFinite(high - low))) return [low];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= 5);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

/** Draws `metric` over `steps`, with a ring at the best and a dashed line at each damaged step. */
function curve(metric, steps) {
  const [width, height, left, bottom, margin] = [420, 190, 52, 22, 12];
  const points = steps.filter((step) => Number.isFinite(step.metrics.get(metric.name)));
  const value = (step) => step.metrics.get(metric.name);
  const scale = (numbers, from, to) => {
    const [low, high] = [least(numbers), most(numbers)];
    return [
      (n) => from + (to - from) * (high > low ? (n - low) / (high - low) : 0.5),
      ticks(low, high),
    ];
  };
  const [x, xs] = scale(
    steps.map((step) => step.step),
    left + 4,
    width - 2 * margin,
  );
  const [y, ys] = scale(points.map(value), height - bottom - 6, margin);
  const dot = (kind, r, step) =>
    el(
      `circle.${kind}`,
      { cx: x(step.step), cy: y(value(step)), r },
      el("title", null, `step ${step.step}: ${number(value(step), 5)}`),
    );
  const drawing = el(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${metric.name} by step` },
    ys.flatMap((n) => [
      el("line.rule", { x1: left, x2: width - margin, y1: y(n), y2: y(n) }),
      el("text", { x: left - 6, y: y(n) + 4, "text-anchor": "end" }, number(n, 4)),
    ]),
    xs
      .filter(Number.isInteger)
      .map((n) => el("text", { x: x(n), y: height - 5, "text-anchor": "middle" }, count(n))),
    steps
      .filter((step) => step.problem)
      .map((step) =>
        el("line.damaged", {
          x1: x(step.step),
          x2: x(step.step),
          y1: margin / 2,
          y2: height - bottom,
        }),
      ),
    el("path.curve", {
      d: `M${points.map((step) => `${x(step.step)} ${y(value(step))}`).join("L")}`,
    }),
    points.length <= MOST_POINTS ? points.map((step) => dot("point", 3, step)) : [],
    metric.best && dot("best", 5, metric.best),
  );
  const best =
    metric.best && `best ${number(value(metric.best), 4)} at step ${count(metric.best.step)}`;
  return el(
    "figure",
    null,
    el("figcaption", null, el("h3", null, metric.name), best && el("span.good", null, best)),
    drawing,
  );
}
