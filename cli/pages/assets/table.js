// A table that searches and sorts, and draws only the rows in view.

const ROW_HEIGHT = 30;
const ROWS_DRAWN = 60;
const LEAST_NAME_WIDTH = 166;

/**
 * `items` have a `name`. With a `root`, they are the leaves of a tree of nodes with `children`.
 * A column is { title, width, right, spare, show(item), key(item), keepsTree }. A narrow window
 * drops the columns with the highest `spare` first.
 */
class Table {
  constructor({ label, columns, items, root, onSelect = () => {} }) {
    Object.assign(this, { label, columns, items, root, onSelect, shown: columns });
    this.status = el("span.faint", { role: "status" });
    this.search = el("input", {
      type: "search",
      placeholder: "Search names; * stands for anything",
      "aria-label": `Search ${label}`,
      oninput: () => this.arrange(),
    });
    this.head = el("tr");
    this.body = el("tbody");
    this.grid = el(
      "table.grid",
      {
        role: root ? "treegrid" : "grid",
        "aria-label": label,
        tabindex: 0,
        onkeydown: (event) => this.press(event),
      },
      el("thead", null, this.head),
      this.body,
    );
    this.view = el("div.scroll", { tabindex: -1, onscroll: () => this.draw() }, this.grid);
    new ResizeObserver(() => requestAnimationFrame(() => this.fit())).observe(this.view);
    this.drawHead();
    this.arrange();
  }

  fit() {
    let shown = this.columns;
    const needed = () => shown.reduce((sum, column) => sum + (column.width ?? LEAST_NAME_WIDTH), 0);
    for (const spare of this.columns.filter((c) => c.spare).sort((a, b) => b.spare - a.spare)) {
      if (needed() > this.view.clientWidth) shown = shown.filter((column) => column !== spare);
    }
    this.grid.style.minWidth = `${needed()}px`;
    if (shown.length === this.shown.length) return;
    this.shown = shown;
    this.drawHead();
    this.draw(true);
  }

  drawHead() {
    this.head.replaceChildren(
      ...this.shown.map((column) => {
        const button = el("button", { onclick: () => this.sortBy(column) }, column.title);
        button.disabled = !column.key;
        const style = column.width && `width: ${column.width}px`;
        return el(`th.${column.right ? "right" : ""}`, { scope: "col", style }, button);
      }),
    );
    this.markOrder();
  }

  markOrder() {
    this.shown.forEach((column, i) => {
      const order =
        this.order?.column === column && (this.order.sign > 0 ? "ascending" : "descending");
      this.head.children[i].ariaSort = order || null;
    });
  }

  sortBy(column) {
    const first = column.right ? -1 : 1;
    this.order = { column, sign: this.order?.column === column ? -this.order.sign : first };
    this.markOrder();
    this.arrange();
  }

  /** What has no value goes last, whichever the direction. */
  sorted(items) {
    if (!this.order) return items;
    const { column, sign } = this.order;
    const keyed = items.map((item) => [column.key(item), item]);
    const has = ([key]) => key !== undefined && !Number.isNaN(key);
    const ordered = keyed.filter(has).sort(([a], [b]) => sign * ((a > b) - (a < b)));
    return ordered.concat(keyed.filter((pair) => !has(pair))).map(([, item]) => item);
  }

  /** A search, or an order that has no meaning for a branch, gives a flat list. */
  arrange(toTop = true) {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    this.isTree = this.root && !words.length && (this.order?.column.keepsTree ?? true);
    let found = this.items;
    if (this.isTree) {
      this.rows = [];
      const add = (node) =>
        this.sorted(node.children).forEach((child) => {
          this.rows.push(child);
          if (child.isOpen) add(child);
        });
      add(this.root);
    } else {
      found = found.filter((item) => words.every((word) => holds(item.name.toLowerCase(), word)));
      this.rows = this.sorted(found);
    }
    const whole = count(this.items.length);
    this.status.textContent = words.length ? `${count(found.length)} of ${whole}` : whole;
    this.grid.ariaRowCount = this.rows.length + 1;
    if (toTop) this.view.scrollTop = 0;
    this.draw(true);
  }

  draw(always = false) {
    const near = Math.floor(this.view.scrollTop / ROW_HEIGHT / 10) * 10 - 10;
    const first = Math.max(0, Math.min(near, this.rows.length - ROWS_DRAWN));
    if (first === this.first && !always) return;
    this.first = first;
    const drawn = this.rows.slice(first, first + ROWS_DRAWN);
    const gap = (rows) =>
      el("tr", { "aria-hidden": true, style: `height: ${rows * ROW_HEIGHT}px` });
    this.body.replaceChildren(
      gap(first),
      ...drawn.map((item, i) => this.row(item, first + i)),
      gap(this.rows.length - first - drawn.length),
    );
    this.markChoice();
  }

  row(item, index) {
    const cells = this.shown.map((column) =>
      el(`td.${column.right ? "right" : ""}`, null, column.show(item, this.isTree)),
    );
    cells[0].title = item.name;
    if (this.isTree) cells[0].style.paddingLeft = `${6 + 14 * Math.min(item.depth, 12)}px`;
    const onclick = () => {
      this.select(item);
      this.toggle(item);
    };
    return el(
      "tr",
      {
        id: `${this.label}-${index}`,
        "aria-rowindex": index + 2,
        "aria-level": this.isTree ? item.depth + 1 : undefined,
        "aria-expanded": item.children && Boolean(item.isOpen),
        onclick,
      },
      cells,
    );
  }

  markChoice() {
    for (const row of this.body.querySelectorAll("[id]")) {
      row.ariaSelected = this.rows[row.ariaRowIndex - 2] === this.chosen;
      if (row.ariaSelected === "true") this.grid.setAttribute("aria-activedescendant", row.id);
    }
  }

  toggle(node, isOpen = !node.isOpen) {
    if (!node.children) return;
    node.isOpen = isOpen;
    this.arrange(false);
  }

  select(item) {
    this.chosen = item;
    this.markChoice();
    this.onSelect(item);
  }

  /** Selects an item, and scrolls just as far as shows it. */
  moveTo(item) {
    const top = this.rows.indexOf(item) * ROW_HEIGHT;
    const lowest = top + 2 * ROW_HEIGHT - this.view.clientHeight;
    this.view.scrollTop = Math.min(top, Math.max(this.view.scrollTop, lowest));
    this.draw();
    this.select(item);
  }

  /** Brings the reader here from elsewhere on the page. */
  reveal(item) {
    for (let node = item.parent; node; node = node.parent) node.isOpen = true;
    this.search.value = "";
    this.arrange();
    this.view.scrollTop = (this.rows.indexOf(item) - 5) * ROW_HEIGHT;
    this.moveTo(item);
    this.view.scrollIntoView({ block: "nearest" });
    this.grid.focus({ preventScroll: true });
  }

  press(event) {
    if (event.target !== this.grid || !this.rows.length) return;
    const at = this.rows.indexOf(this.chosen);
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: 15,
      PageUp: -15,
      End: Infinity,
      Home: -Infinity,
    };
    const node = this.rows[at] ?? this.rows[0];
    if (event.key in steps) {
      this.moveTo(this.rows[Math.max(0, Math.min(at + steps[event.key], this.rows.length - 1))]);
    } else if (event.key === "ArrowLeft" && !node.isOpen && this.isTree && node.depth) {
      this.moveTo(node.parent);
    } else if (event.key === "ArrowLeft" || event.key === "ArrowRight") {
      this.toggle(node, event.key === "ArrowRight");
    } else if (event.key === "Enter" || event.key === " ") {
      this.toggle(node);
    } else {
      return;
    }
    event.preventDefault();
  }
}

/** Whether the parts of `word` between its stars come in `name`, in their order. */
function holds(name, word) {
  let from = 0;
  return word.split("*").every((part) => {
    const at = name.indexOf(part, from);
    from = at + part.length;
    return at >= 0;
  });
}
