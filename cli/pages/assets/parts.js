// Elements and numbers. Text only ever enters the page as a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text", "title"]);

/** Makes an element from "tag.class.class", its attributes or listeners, and its children. */
function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== undefined) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child));
  return node;
}

const section = (title, beside, ...body) =>
  el("section", null, el("header", null, el("h2", null, title), beside), ...body);

const remark = (text) => el("span.faint", null, text);

const badge = (tone, text) => el(`span.badge.${tone}`, null, text);

const tiles = (entries) =>
  el(
    "dl.tiles",
    null,
    entries.map(([label, value, tone = ""]) =>
      el("div", null, el("dt", null, label), el(`dd.${tone}`, null, value)),
    ),
  );

const facts = (entries) =>
  el(
    "dl.facts",
    null,
    entries
      .filter(([, value]) => value)
      .flatMap(([label, values]) => [
        el("dt", null, label),
        ...[values].flat().map((value) => el("dd", null, value)),
      ]),
  );

const count = (n) => n?.toLocaleString("en") ?? "";

const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** JSON has no NaN or infinity, so those come as strings. */
const numeric = (value) => (typeof value === "string" ? Number(value) : (value ?? undefined));

function number(x, digits = 3) {
  if (x === undefined) return "";
  if (!Number.isFinite(x)) return String(x).replace("Infinity", "∞");
  const size = Math.abs(x);
  if (size >= 1e6 || (size && size < 1e-3)) return Number(x.toPrecision(digits)).toExponential();
  return String(size >= 10 ** digits ? Math.round(x) : Number(x.toPrecision(digits)));
}

function scaled(n, base, units) {
  const power = Math.max(0, Math.min(Math.floor(Math.log(n) / Math.log(base)), units.length - 1));
  const value = n / base ** power;
  return `${value.toFixed(power && value < 99.95 ? 1 : 0)} ${units[power]}`.trim();
}

const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);

const amount = (n) => scaled(n, 1000, ["", "K", "M", "B", "T"]);

function share(part, whole) {
  if (part === undefined || !whole) return "";
  const percent = (100 * part) / whole;
  if (part && percent < 1) return "<1%";
  return part < whole && percent > 99 ? ">99%" : `${Math.round(percent)}%`;
}

const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);

/** Adds up `weigh(item)` by `key(item)`, and returns the pairs with the heaviest first. */
function totals(items, key, weigh = () => 1) {
  const sums = new Map();
  for (const item of items) sums.set(key(item), (sums.get(key(item)) ?? 0) + weigh(item));
  return [...sums].sort((a, b) => b[1] - a[1]);
}
