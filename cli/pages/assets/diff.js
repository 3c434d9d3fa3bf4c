// A diff: what moved and how far, by the kind of layer and its depth.

const STATUS_TONES = {
  changed: "warn",
  added: "good",
  removed: "bad",
  reshaped: "bad",
  retyped: "bad",
};
const MARKS = { added: "+", removed: "−", reshaped: "≠" };
const MOST_DEPTHS = 64;
const MOST_ROLES = 48;
const MOST_DECADES = 6;
const STAGE_AND_BLOCK = "(?<=[a-z])[0-9]{1,9}[/.][0-9]{1,9}(?=[/.])";
const DEPTH = new RegExp(`${STAGE_AND_BLOCK}|(?<![0-9a-z])[0-9]{1,9}(?![0-9a-z])`, "i");
const naturally = new Intl.Collator("en", { numeric: true }).compare;

/**
 * A name's first number that stands alone is its depth, or a pair as in "layer3.1". The rest is its
 * role, in which the places of a list are one, as experts are. "fc1" and "fc2" are two roles.
 */
function changeOf([name, status, note, l2, maxAbs, differing, elements, isBookkeeping], index) {
  const depth = name.match(DEPTH) ?? name.match(/[0-9]{1,9}(?=[/.])/);
  return {
    name,
    index,
    status,
    note,
    l2: numeric(l2),
    maxAbs: numeric(maxAbs),
    differing,
    elements,
    isBookkeeping,
    depth: depth && depth[0],
    role: depth
      ? `${name.slice(0, depth.index)}*${name.slice(depth.index + depth[0].length)}`.replace(
          /(?<=[/.])[0-9]+(?=[/.]|$)/g,
          "*",
        )
      : name,
  };
}

/** Returns a logarithmic scale from 0 to 1, and the changes at its ends. */
function heatScale(changes) {
  const moved = changes.map((change) => change.l2).filter((l2) => l2 > 0 && l2 < Infinity);
  const high = moved.length ? most(moved) : 1;
  const low = Math.min(Math.max(least(moved), high / 10 ** MOST_DECADES), high / 10);
  return {
    low,
    high,
    far: (l2) => Math.min(1, Math.max(0, Math.log(l2 / low) / Math.log(high / low))),
  };
}

/** Returns the depths that head the columns, and for each role the furthest change in each. */
function cellsOf(changes) {
  const all = [...new Set(changes.map((change) => change.depth))]
    .filter((d) => d !== null)
    .sort(naturally);
  const step = Math.ceil(all.length / MOST_DEPTHS);
  const columns = new Map(all.map((depth, i) => [depth, 1 + Math.floor(i / step)]));
  const weight = (change) => (change.status in MARKS ? Infinity : (change.l2 ?? -1));
  const roles = new Map();
  for (const change of changes.filter(
    (change) => change.status in MARKS || change.l2 !== undefined,
  )) {
    const { role } = change;
    const cells = roles.get(role) ?? roles.set(role, []).get(role);
    const column = columns.get(change.depth) ?? 0;
    if (!cells[column] || weight(change) > weight(cells[column])) cells[column] = change;
  }
  return [all.filter((_, i) => i % step === 0), roles];
}

function picture(everything, table) {
  const weights = everything.filter((change) => !change.isBookkeeping);
  const changes = weights.some((change) => change.l2) ? weights : everything;
  const [depths, roles] = cellsOf(changes);
  const { low, high, far } = heatScale(changes);
  const shown = [...roles]
    .slice(0, MOST_ROLES)
    .sort(
      ([a, x], [b, y]) =>
        Boolean(x[0]) - Boolean(y[0]) || naturally(a, b),
    );
  const first = shown.some(([, cells]) => cells[0]) ? 0 : 1;
  const cell = (change) => {
    if (!change) return el("td");
    const title = `${change.name}: ${change.l2 ? `relative L2 ${number(change.l2)}` : change.status}`;
    const style = change.l2 ? `--far: ${far(change.l2)}` : undefined;
    const tone = change.l2 ? "heat" : (STATUS_TONES[change.status] ?? "");
    return el(
      `td.${tone}`,
      { title, "aria-label": title, style, onclick: () => table.reveal(change) },
      MARKS[change.status],
    );
  };
  const heads = ["none", ...depths].slice(first);
  const rows = shown.map(([role, cells]) =>
    el(
      "tr",
      null,
      el("th.name", { scope: "row", title: role }, role),
      heads.map((_, i) => cell(cells[first + i])),
    ),
  );
  const ramp = Array.from({ length: 12 }, (_, i) => el("i.heat", { style: `--far: ${i / 11}` }));
  const hidden =
    roles.size > shown.length
      ? ` The table has ${counted(roles.size - shown.length, "more kind")}.`
      : "";
  return (
    rows.length > 0 &&
    section(
      "What moved",
      remark(`A row for each kind of tensor, and a column for each depth.${hidden}`),
      el(
        "div.moves",
        { tabindex: 0 },
        el(
          "table",
          null,
          el(
            "tr",
            null,
            el("th.name", null, "depth"),
            heads.map((head) => el("th", { scope: "col" }, head)),
          ),
          rows,
        ),
      ),
      el(
        "p.legend",
        null,
        el("span", null, "relative L2 change"),
        el("span", null, `${number(low, 2)} `, ramp, ` ${number(high, 2)}`),
        el("span", null, el("i"), "identical"),
        remark("+ added  − removed  ≠ reshaped"),
      ),
    )
  );
}

function diffParts({ equal, rows }) {
  const changes = rows.map(changeOf);
  const status = (change) =>
    el(`span.${STATUS_TONES[change.status] ?? "faint"}`, null, `${change.status} ${change.note}`);
  const table = new Table({
    label: "tensors",
    items: changes,
    columns: [
      {
        title: "name",
        show: (change) => el("span.name", null, change.name),
        key: (change) => change.name,
      },
      {
        title: "status",
        width: changes.some((change) => change.note) ? 260 : 90,
        spare: 1,
        show: status,
        key: (change) => change.status,
      },
      {
        title: "relative L2",
        width: 104,
        right: true,
        show: (change) => number(change.l2),
        key: (change) => change.l2,
      },
      {
        title: "max abs",
        width: 96,
        right: true,
        spare: 2,
        show: (change) => number(change.maxAbs),
        key: (change) => change.maxAbs,
      },
      {
        title: "differing",
        width: 96,
        right: true,
        spare: 3,
        show: (change) => share(change.differing, change.elements),
        key: (change) => change.differing / change.elements,
      },
    ],
  });
  const counts = totals(changes, (change) => change.status).map(([status, n]) => [
    status,
    count(n),
  ]);
  return [
    tiles([["verdict", equal ? "equal" : "different", equal ? "good" : "warn"], ...counts]),
    picture(changes, table),
    section("Tensors", [table.status, table.search], table.view),
  ];
}
