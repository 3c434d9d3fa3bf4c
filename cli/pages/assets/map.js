// The map of where the bytes are: nested rectangles, coloured by what a tensor does in its layer.

const HUES = [215, 28, 152, 285, 50, 185, 335, 95];
const LEAST_AREA = 130;
const LABEL_HEIGHT = 19;

const roleOf = (tensor) => (tensor.role ??= tensor.name.replace(/[0-9]+/g, "*"));

const leavesOf = (node) => node.children?.flatMap(leavesOf) ?? [node];

const largestIn = (node) =>
  node.children ? largestIn(node.children.reduce((a, b) => (b.bytes > a.bytes ? b : a))) : node;

/** Lays out nodes, the largest first, in rows whose rectangles are as near square as can be. */
function squarify(nodes, width, height) {
  const placed = [];
  let [x, y, next] = [0, 0, 0];
  let left = nodes.reduce((sum, node) => sum + node.bytes, 0);
  while (next < nodes.length) {
    const [w, h] = [width - x, height - y];
    const [along, across] = w >= h ? [h, w] : [w, h];
    let [stop, bytes, best] = [next, 0, Infinity];
    for (; stop < nodes.length; stop++) {
      const sum = bytes + nodes[stop].bytes;
      const aspect = (node) => (across * sum) / left / ((along * node.bytes) / sum);
      const worst = Math.max(aspect(nodes[stop]), 1 / aspect(nodes[next]));
      if (worst > best) break;
      [bytes, best] = [sum, worst];
    }
    const thickness = (across * bytes) / left;
    let offset = 0;
    for (const node of nodes.slice(next, stop)) {
      const length = (along * node.bytes) / bytes;
      placed.push([
        node,
        ...(w >= h ? [x, y + offset, thickness, length] : [x + offset, y, length, thickness]),
      ]);
      offset += length;
    }
    [x, y] = w >= h ? [x + thickness, y] : [x, y + thickness];
    [next, left] = [stop, left - bytes];
  }
  return placed;
}

/** Returns the nodes to draw inside one. Those that would be specks are put in a few groups. */
function drawable(node, nodes, area) {
  const all = nodes.filter((child) => child.bytes).sort((a, b) => b.bytes - a.bytes);
  const large = all.filter((child) => (area * child.bytes) / node.bytes >= LEAST_AREA);
  const specks = all.slice(large.length);
  if (specks.length < 2) return all;
  const step = Math.ceil(specks.length / (large.length ? 1 : 12));
  for (let i = 0; i < specks.length; i += step) {
    const children = specks.slice(i, i + step);
    const label = `${children[0].name} and ${count(children.length - 1)} more`;
    const bytes = children.reduce((sum, child) => sum + child.bytes, 0);
    const isMarked = children.some((child) => child.isMarked);
    large.push({ name: label, label, children, bytes, isMarked, isSpecks: true });
  }
  return large.sort((a, b) => b.bytes - a.bytes);
}

function byteMap(root, tensors, onTensor) {
  const roles = totals(tensors, roleOf, (tensor) => tensor.bytes).filter(
    ([, bytes], i) => i < HUES.length && bytes > root.bytes / 200,
  );
  const hues = new Map(roles.map(([role], i) => [role, HUES[i]]));
  const map = el("div.map", { role: "group", "aria-label": "Map of the bytes", onkeydown: leave });
  const crumbs = el("nav.crumbs", { "aria-label": "Zoom" });
  let trail = [root];

  /** Two levels of branches get a heading. Only the outermost tiles are buttons. */
  function inside(parent, width, height, top, path) {
    const nodes = drawable(
      parent,
      path.length < 2 ? parent.children : leavesOf(parent),
      width * height,
    );
    return squarify(nodes, width, height).map(([node, x, y, w, h]) => {
      const isPlain =
        parent.isSpecks || node.isSpecks || !parent.name || /^[0-9]+$/.test(node.label);
      const label = isPlain ? node.name : node.name.slice(parent.name.length + 1);
      const nests = node.children && !node.isSpecks && w > 56 && h > 64;
      const hue = nests ? undefined : hues.get(roleOf(largestIn(node)));
      const title = `${node.name} · ${size(node.bytes)} · ${share(node.bytes, root.bytes)}`;
      const classes = ["tile", hue !== undefined && "hued", node.isMarked && !nests && "marked"];
      const onclick = (event) => {
        event.stopPropagation();
        if (node.children) zoom([...trail, ...path, node]);
        else if (path.length) zoom([...trail, ...path]);
        else onTensor(node);
      };
      const style = `left: ${x}px; top: ${y + top}px; width: ${w}px; height: ${h}px; --hue: ${hue}`;
      return el(
        [path.length ? "span" : "button", ...classes.filter(Boolean)].join("."),
        { style, title, "aria-label": path.length ? undefined : title, onclick },
        w > 30 && h > 17 && el("span.label", null, label, w > 120 && remark(size(node.bytes))),
        nests ? inside(node, w - 2, h - LABEL_HEIGHT - 2, LABEL_HEIGHT, [...path, node]) : [],
      );
    });
  }

  function draw() {
    map.replaceChildren(...inside(trail.at(-1), map.clientWidth, map.clientHeight, 0, []));
    crumbs.replaceChildren(
      ...trail.map((node, i) =>
        el("button.name", { onclick: () => zoom(trail.slice(0, i + 1)) }, node.label),
      ),
    );
  }

  function zoom(to) {
    trail = to;
    draw();
    map.firstChild?.focus({ preventScroll: true });
  }

  function leave(event) {
    if (event.key === "Escape" && trail.length > 1) zoom(trail.slice(0, -1));
  }

  new ResizeObserver(draw).observe(map);
  const legend = el(
    "p.legend",
    null,
    roles.map(([role, bytes]) =>
      el(
        "span",
        null,
        el("i.hued", { style: `--hue: ${hues.get(role)}` }),
        el("span.name", null, role),
        remark(` ${share(bytes, root.bytes)}`),
      ),
    ),
  );
  return section(
    "Where the bytes are",
    [crumbs, remark("Click to zoom in; Esc goes back.")],
    map,
    legend,
  );
}
