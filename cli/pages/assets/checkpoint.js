// A checkpoint: what deserves a look, the map, and the tree.

const TONES = { damaged: "bad", "non-finite": "bad", dead: "warn", outlying: "warn" };
const CONCERNS_AT_ONCE = 8;
const ROWS_AT_FIRST = 40;
const MAX_DEPTH = 32;

function tensorOf(row, index) {
  const [
    name,
    dtype,
    shape,
    params,
    bytes,
    min,
    max,
    mean,
    std,
    zeros,
    nans,
    infinities,
    low,
    high,
    bins,
  ] = row;
  return {
    name,
    index,
    dtype,
    shape,
    params,
    bytes,
    zeros,
    nans,
    infinities,
    bins,
    low: numeric(low),
    high: numeric(high),
    min: numeric(min),
    max: numeric(max),
    mean: numeric(mean),
    std: numeric(std),
  };
}

/** Splits names at "/" and ".". A branch with one child is joined to it. */
function treeOf(tensors) {
  const root = { name: "", label: "all", children: [], branches: new Map() };
  for (const tensor of tensors) {
    let [node, start, depth] = [root, 0, 0];
    for (const { index } of tensor.name.matchAll(/(?<=[^/.])[/.](?=[^/.])/g)) {
      if (++depth > MAX_DEPTH) break;
      const part = tensor.name.slice(start, index);
      if (!node.branches.has(part)) {
        const branch = {
          name: tensor.name.slice(0, index),
          index: tensor.index,
          children: [],
          branches: new Map(),
        };
        node.branches.set(part, branch);
        node.children.push(branch);
      }
      [node, start] = [node.branches.get(part), index];
    }
    node.children.push(tensor);
  }
  settle(root, 0);
  return root;
}

function settle(node, depth) {
  Object.assign(node, { params: 0, bytes: 0, tensors: 0 });
  node.children = node.children.map((child) => {
    while (child.children?.length === 1) [child] = child.children;
    child.parent = node;
    child.depth = depth;
    child.label = child.name.slice(depth && node.name.length + 1);
    if (child.children) settle(child, depth + 1);
    node.params += child.tiedTo ? 0 : child.params;
    node.bytes += child.bytes;
    node.tensors += child.tensors ?? 1;
    node.isMarked ||= child.isMarked;
    return child;
  });
}

/** Opens the way to one tensor, and then level after level for as long as the rows stay few. */
function openSome(root, first) {
  for (let node = first.parent; node; node = node.parent) node.isOpen = true;
  let [level, rows] = [root.children, root.children.length];
  while (level.length) {
    const branches = level.filter((node) => node.children);
    level = branches.flatMap((node) => node.children);
    if ((rows += level.length) > ROWS_AT_FIRST) return;
    for (const node of branches) node.isOpen = true;
  }
}

function details(node) {
  const title = el("h3", null, node.name);
  const sizes = [
    ["parameters", count(node.params)],
    ["size", size(node.bytes)],
  ];
  if (node.children) return [title, facts([["tensors", count(node.tensors)], ...sizes])];
  const ends = el(
    "p.ends.faint",
    null,
    el("span", null, number(node.low)),
    el("span", null, number(node.high)),
  );
  return [
    title,
    node.concern && el(`p.${TONES[node.concern.kind]}`, null, node.concern.message),
    node.bins && el("div", null, histogram(node.bins, 110), ends),
    facts([
      ["type", `${node.dtype} ${node.shape}`],
      ["tied to", node.tiedTo?.name],
      ...sizes,
      ...["min", "max", "mean", "std"].map((key) => [key, number(node[key], 5)]),
      ["zeros", count(node.zeros)],
      ["NaN", node.nans && count(node.nans)],
      ["infinite", node.infinities && count(node.infinities)],
    ]),
  ].filter(Boolean);
}

function tensorTable(tensors, root, first) {
  const statistic = (key, spare) => ({
    title: key,
    width: 76,
    right: true,
    spare,
    show: (t) => number(t[key]),
    key: (t) => t[key],
  });
  const name = (node, isTree) => [
    el("span.name", null, isTree ? node.label : node.name),
    node.concern && badge(TONES[node.concern.kind], node.concern.kind),
    node.tiedTo && badge("faint", "tied"),
    node.children && node.isMarked && !node.isOpen && badge("bad", "!"),
  ];
  const aside = el("aside", { "aria-live": "polite" });
  const table = new Table({
    label: "tensors",
    items: tensors,
    root,
    onSelect: (node) => aside.replaceChildren(...details(node)),
    columns: [
      { title: "name", show: name, key: (t) => t.index, keepsTree: true },
      { title: "dtype", width: 76, spare: 4, show: (t) => t.dtype, key: (t) => t.dtype },
      {
        title: "shape",
        width: 120,
        spare: 2,
        show: (t) => t.shape ?? remark(counted(t.tensors, "tensor")),
        key: (t) => t.params,
        keepsTree: true,
      },
      {
        title: "size",
        width: 80,
        right: true,
        show: (t) => size(t.bytes),
        key: (t) => t.bytes,
        keepsTree: true,
      },
      statistic("min", 7),
      statistic("max", 6),
      statistic("std", 3),
      {
        title: "zeros",
        width: 64,
        right: true,
        spare: 5,
        show: (t) => share(t.zeros, t.params),
        key: (t) => t.zeros / t.params,
      },
      { title: "histogram", width: 100, spare: 1, show: (t) => t.bins && histogram(t.bins, 18) },
    ],
  });
  table.select(first);
  return [
    table,
    section("Tensors", [table.status, table.search], el("div.split", null, table.view, aside)),
  ];
}

function concernList(concerns, table) {
  const list = el("ul.concerns");
  const more = el("button.name", { onclick: () => extend(10 * CONCERNS_AT_ONCE) });
  function extend(by) {
    const shown = list.children.length;
    list.append(
      ...concerns
        .slice(shown, shown + by)
        .map(({ tensor, kind, message }) =>
          el(
            "li",
            null,
            badge(TONES[kind], kind),
            el("button.name", { onclick: () => table.reveal(tensor) }, tensor.name),
            remark(message),
          ),
        ),
    );
    more.textContent = `${count(concerns.length - list.children.length)} more`;
    more.hidden = list.children.length === concerns.length;
  }
  extend(CONCERNS_AT_ONCE);
  const kinds = totals(concerns, ({ kind }) => kind).map(([kind, n]) => `${count(n)} ${kind}`);
  return section("Look at these first", remark(kinds.join(" · ")), list, more);
}

function checkpointParts(checkpoint) {
  const tensors = checkpoint.tensors.map(tensorOf);
  const concerns = checkpoint.concerns.map(([index, kind, message]) => ({
    tensor: tensors[index],
    kind,
    message,
  }));
  for (const concern of concerns) {
    concern.tensor.concern ??= concern;
    concern.tensor.isMarked = true;
  }
  for (const [index, first] of checkpoint.tied) {
    Object.assign(tensors[index], { tiedTo: tensors[first], bytes: 0 });
  }
  const root = treeOf(tensors);
  const [[dtype, bytes] = []] = totals(
    tensors,
    (t) => t.dtype,
    (t) => t.bytes,
  );
  const summary = tiles([
    ["format", checkpoint.format],
    [
      "tensors",
      count(tensors.length) +
        (tensors.length < checkpoint.count ? ` of ${count(checkpoint.count)}` : ""),
    ],
    ["parameters", amount(root.params)],
    ["size", size(root.bytes)],
    [bytes < root.bytes ? `dtype of ${share(bytes, root.bytes)}` : "dtype", dtype ?? "none"],
    !checkpoint.hasStatistics
      ? ["values", "not read", "warn"]
      : [
          "NaN, dead or outlying",
          concerns.length ? count(concerns.length) : "none",
          TONES[concerns[0]?.kind] ?? "good",
        ],
  ]);
  if (!tensors.length) return [summary];
  const first = concerns[0]?.tensor ?? largestIn(root);
  openSome(root, first);
  const [table, listed] = tensorTable(tensors, root, first);
  return [
    summary,
    concerns.length > 0 && concernList(concerns, table),
    root.bytes > 0 && byteMap(root, tensors, (tensor) => table.reveal(tensor)),
    listed,
  ];
}
