// A run: its metrics over the steps, with the best and the damaged ones marked.

const LOWER_IS_BETTER =
  /loss|err|perplexity|ppl|nll|(^|[^a-z])(wer|cer|fid|r?mse|mae|bpc)($|[^a-z])/i;
const HIGHER_IS_BETTER =
  /acc|score|reward|return|precision|recall|bleu|rouge|(^|[^a-z])(f1|auc|map|m?iou|psnr|ssim)($|[^a-z])/i;
const MOST_METRICS = 24;

/** Its name says which way a metric gets better, if any. A damaged step is never the best. */
function metricOf(name, steps) {
  const sign = LOWER_IS_BETTER.test(name) ? -1 : Number(HIGHER_IS_BETTER.test(name));
  const score = (step) => sign * step.metrics.get(name);
  const sound = steps.filter((step) => !step.problem && Number.isFinite(score(step)));
  const best =
    sign && sound.length ? sound.reduce((a, b) => (score(b) >= score(a) ? b : a)) : undefined;
  return { name, best };
}

function runParts(listed) {
  const items = listed.map((item, index) => ({
    ...item,
    index,
    metrics: new Map(item.metrics.map(([name, value]) => [name, numeric(value)])),
  }));
  const steps = items.filter((item) => item.step !== null).sort((a, b) => a.step - b.step);
  const names = new Set(
    steps.flatMap((step) =>
      [...step.metrics].filter(([, x]) => Number.isFinite(x)).map(([name]) => name),
    ),
  );
  const rank = ({ name, best }) => (best ? (/val|test/i.test(name) ? 0 : 1) : 2);
  const metrics = [...names]
    .map((name) => metricOf(name, steps))
    .sort((a, b) => rank(a) - rank(b))
    .slice(0, MOST_METRICS);
  const main = metrics.find((metric) => metric.best);
  const curves = metrics.filter(({ name }) => name !== "epoch");
  const damaged = items.filter((item) => item.problem);
  const marks = (item) => [
    el("span.name", null, item.name),
    item === main?.best && badge("good", "best"),
    item.latest && badge("faint", "latest"),
    item.problem && badge("bad", "damaged"),
  ];
  const table = new Table({
    label: "checkpoints",
    items,
    columns: [
      { title: "checkpoint", show: marks, key: (item) => item.index },
      {
        title: "step",
        width: 84,
        right: true,
        spare: 1,
        show: (item) => count(item.step),
        key: (item) => item.step ?? undefined,
      },
      {
        title: "saved",
        width: 160,
        spare: 3,
        show: (item) => item.saved,
        key: (item) => item.saved,
      },
      {
        title: "size",
        width: 84,
        right: true,
        spare: 2,
        show: (item) => size(item.bytes),
        key: (item) => item.bytes,
      },
      ...metrics.map(({ name }, i) => ({
        title: name,
        width: 110,
        right: true,
        spare: name === main?.name ? 0 : 4 + i,
        show: (item) => number(item.metrics.get(name), 5),
        key: (item) => item.metrics.get(name),
      })),
    ],
  });
  const problems = damaged
    .slice(0, 100)
    .map((item) =>
      el(
        "li",
        null,
        badge("bad", "damaged"),
        el("button.name", { onclick: () => table.reveal(item) }, item.name),
        remark(item.problem),
      ),
    );
  return [
    tiles([
      ["checkpoints", count(items.length)],
      ["size in all", size(items.reduce((sum, item) => sum + item.bytes, 0))],
      ...(steps.length ? [["last step", count(steps.at(-1).step)]] : []),
      ...(main ? [[`best step by ${main.name}`, count(main.best.step), "good"]] : []),
      ["damaged", damaged.length ? count(damaged.length) : "none", damaged.length ? "bad" : "good"],
    ]),
    damaged.length > 0 &&
      section("Do not resume from these", null, el("ul.concerns", null, problems)),
    curves.length > 0 &&
      section(
        "Metrics",
        remark("A ring marks the best step, and a dashed line a damaged one."),
        el(
          "div.charts",
          null,
          curves.map((metric) => curve(metric, steps)),
        ),
      ),
    section("Checkpoints", [table.status, table.search], table.view),
  ];
}
