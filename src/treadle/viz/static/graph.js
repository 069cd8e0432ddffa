// Drawing a directed graph: dagre places the nodes, and repeats and far parts are each drawn as one box.

const MOST_DRAWN = 600;
const FEWEST_DRAWN = 20;
const MOST_CROSSED_RANKS = 14000; // Layout takes time for each rank that an edge passes through.
const LONGEST_LABEL = 30;
const CHARACTER_WIDTH = 7.25;
const LINE_HEIGHT = 15;
const RANK_GAP = 36;
const LEGIBLE_SCALE = 0.62;
const HOT_SHARE = 0.1; // A node that took this share of the time is marked.
const DRAG_PIXELS = 4; // A pointer that moves no further is clicking.

// Nodes are {labels, classes, sources} and perhaps {nanoseconds}, sources first. Folds are [start, end, times].
// An item is what is drawn for the nodes from its `start` up to its `end`: one node, or a box that stands for several.
class GraphView {
  constructor(nodes, folds, noun, onSelect) {
    Object.assign(this, { nodes, folds, noun, onSelect, opened: new Set(), x: 0, y: 0, scale: 1 });
    this.nanoseconds = sum(nodes, (node) => node.nanoseconds ?? 0);
    this.scene = svg("g");
    const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8,
      markerUnits: "userSpaceOnUse", orient: "auto" }, svg("path", { d: "M0,0L8,4L0,8z" }));
    this.canvas = svg("svg", {}, svg("defs", {}, arrow), this.scene);
    this.refold = h("button", { onclick: () => { this.opened.clear(); this.show(); } }, "Fold repeats");
    const controls = h("div.controls", {}, this.refold,
      h("button", { title: "Zoom out", onclick: () => this.zoom(1 / 1.4) }, "−"),
      h("button", { title: "Zoom in", onclick: () => this.zoom(1.4) }, "+"),
      h("button", { onclick: () => this.fit() }, "Fit"));
    this.element = h("div.graph", {}, this.canvas, controls);
    this.listen();
  }

  // Call it once the element is in the page. It brings node `focus` into view, or else what took the most time.
  show(focus) {
    if (focus != null) {
      const fold = this.folds.find(([start, end]) => start <= focus && focus < end);
      if (fold) this.opened.add(fold);
    }
    this.draw(this.affordableItems(focus ?? 0));
    this.fit();
    if (this.scale >= LEGIBLE_SCALE) return;
    const slowest = this.nanoseconds ? slowestFirst(this.items.filter((item) => item.nanoseconds))[0] : null;
    this.closeIn(focus == null ? slowest : this.items[this.owner[focus]]);
  }

  // An item for each closed fold, and for each node outside them.
  allItems() {
    const closed = new Map(this.folds.filter((fold) => !this.opened.has(fold)).map((fold) => [fold[0], fold]));
    const found = [];
    for (let start = 0; start < this.nodes.length; start = found.at(-1).end) {
      const fold = closed.get(start);
      found.push(fold ? this.foldBox(fold) : { ...this.nodes[start], start, end: start + 1 });
    }
    return found;
  }

  foldBox(fold) {
    const [start, end, times] = fold;
    const each = counted((end - start) / times, this.noun);
    return this.box(start, end, [`× ${times} more`, `of the ${each} before`], () => this.show(start));
  }

  box(start, end, labels, open) {
    const hidden = this.nodes.slice(start, end);
    const marks = ["added", "removed"].filter((mark) => hidden.some((node) => node.classes.includes(`.${mark}`)));
    const nanoseconds = sum(hidden, (node) => node.nanoseconds ?? 0);
    const time = nanoseconds && `${duration(nanoseconds)} · ${percent(nanoseconds / this.nanoseconds)}`;
    const classes = [".fold", ...marks].join(".");
    return { start, end, nanoseconds, labels: [...labels, time, "click to open"], classes, open };
  }

  // As much of the graph around node `focus` as can be laid out in about a second.
  affordableItems(focus) {
    const all = this.allItems();
    const at = all.findIndex(({ end }) => focus < end);
    for (let count = MOST_DRAWN; ; count = Math.floor(count * 0.8)) {
      const first = clamp(at - Math.floor(count / 2), 0, Math.max(all.length - count, 0));
      const items = this.withEnds(all.slice(first, first + count));
      if (count < FEWEST_DRAWN || this.crossedRanks(items) <= MOST_CROSSED_RANKS) return items;
    }
  }

  // An estimate of how many ranks all edges pass through.
  crossedRanks(items) {
    const links = this.links(items);
    const ranks = items.map(() => 0);
    for (const [from, to] of links) ranks[to] = Math.max(ranks[to], ranks[from] + 1);
    // A node with no sources is drawn just above its first reader.
    const fromRoots = groupBy(links.filter(([from]) => !ranks[from]), ([from]) => from);
    for (const [from, own] of fromRoots) ranks[from] = least(own, ([, to]) => ranks[to]) - 1;
    return sum(links, ([from, to]) => ranks[to] - ranks[from] - 1);
  }

  // For each node, the number of the item that stands for it.
  owners(items) {
    const owner = new Int32Array(this.nodes.length);
    items.forEach(({ start, end }, at) => owner.fill(at, start, end));
    return owner;
  }

  // Pairs of items, in the order of their readers.
  links(items) {
    const owner = this.owners(items);
    return items.flatMap(({ start, end }, to) => {
      const sources = this.nodes.slice(start, end).flatMap((node) => node.sources);
      return distinct(sources.map((source) => owner[source])).filter((from) => from !== to).map((from) => [from, to]);
    });
  }

  // Adds a box for the nodes before `items`, and one for those after them.
  withEnds(items) {
    const [start, end, total] = [items[0]?.start ?? 0, items.at(-1)?.end ?? 0, this.nodes.length];
    if (start) items.unshift(this.box(0, start, [`${counted(start, this.noun)} earlier`], () => this.show(start - 1)));
    const later = total - end;
    if (later) items.push(this.box(end, total, [`${counted(later, this.noun)} later`], () => this.show(end)));
    return items;
  }

  draw(items) {
    Object.assign(this, { items, owner: this.owners(items) });
    const layout = new dagre.graphlib.Graph()
      .setGraph({ nodesep: 14, edgesep: 7, ranksep: RANK_GAP, marginx: 24, marginy: 24 });
    items.forEach((item, at) => {
      item.labels = item.labels.filter(Boolean).map((label) => shortened(label, LONGEST_LABEL));
      const width = 22 + CHARACTER_WIDTH * most(item.labels, (label) => label.length);
      layout.setNode(`${at}`, { width, height: 12 + LINE_HEIGHT * item.labels.length });
    });
    for (const [from, to] of this.links(items)) layout.setEdge(`${from}`, `${to}`, {});
    if (items.length) dagre.layout(layout);
    ({ width: this.width = 1, height: this.height = 1 } = layout.graph());
    this.edges = layout.edges().map((edge) => {
      const d = edgePath(layout.node(edge.v), layout.edge(edge).points.slice(1, -1), layout.node(edge.w));
      return { ends: [+edge.v, +edge.w], element: svg("path.edge", { d, "marker-end": "url(#arrow)" }) };
    });
    items.forEach((item, at) => this.drawItem(Object.assign(item, { place: layout.node(`${at}`) })));
    fill(this.scene, this.edges.map((edge) => edge.element), items.map((item) => item.element));
    this.refold.hidden = !this.opened.size;
  }

  drawItem(item) {
    const { x, y, width, height } = item.place;
    const outline = (offset) => svg("rect", { x: offset - width / 2, y: offset - height / 2, width, height, rx: 7 });
    const labels = item.labels.map((label, at) =>
      svg(`text${when(!at, "first")}`, { y: 17.5 - height / 2 + LINE_HEIGHT * at }, label));
    const onclick = () => {
      if (!this.wasDragged) (item.open ?? this.onSelect)(item.start);
    };
    const isHot = item.nanoseconds > 0 && item.nanoseconds >= HOT_SHARE * this.nanoseconds;
    item.element = svg(`g.node${item.classes}${when(isHot, "hot")}`, { transform: `translate(${x},${y})`, onclick },
      item.open && [outline(8), outline(4)], outline(0), labels);
  }

  // Marks node `chosen` and its edges. If there are `companions`, all other nodes fade.
  select(chosen, companions) {
    const own = this.owner[chosen];
    const kept = companions && new Set(companions.map((at) => this.owner[at]));
    this.items.forEach(({ element }, at) => {
      element.classList.toggle("selected", at === own);
      element.classList.toggle("faded", Boolean(kept) && !kept.has(at) && at !== own);
    });
    for (const { ends, element } of this.edges) element.classList.toggle("selected", ends.includes(own));
  }

  fit() {
    const { width, height } = this.canvas.getBoundingClientRect();
    this.scale = Math.min(width / this.width, height / this.height, 1.1);
    this.move((width - this.width * this.scale) / 2, (height - this.height * this.scale) / 2);
  }

  // For a graph that is too large to read whole. Long edges leave much of it empty, so of the views that have the
  // `wanted` item, this takes the one with the most boxes.
  closeIn(wanted) {
    const room = this.canvas.getBoundingClientRect();
    this.scale = clamp(room.width / this.width, LEGIBLE_SCALE, 0.85);
    const [width, height] = [room.width / this.scale, room.height / this.scale];
    const around = (at, length, whole) => (whole <= length ? whole / 2 : clamp(at, length / 2, whole - length / 2));
    const shows = ({ x, y }, { place }) =>
      2 * Math.abs(place.x - x) + place.width <= width && 2 * Math.abs(place.y - y) + place.height <= height;
    const shifts = [0, -0.1, 0.1, -0.2, 0.2, -0.3, 0.3, -0.4, 0.4];
    const shifted = ({ x, y }) =>
      shifts.flatMap((dy) => shifts.map((dx) => ({ x: x + dx * width, y: y + dy * height })));
    const views = wanted ? shifted(wanted.place) : this.items.map(({ place }) => place);
    const boxes = (view) =>
      (wanted && !shows(view, wanted) ? 0 : this.items.filter((item) => shows(view, item)).length);
    const [{ x, y }] = views
      .map((view) => ({ x: around(view.x, width, this.width), y: around(view.y, height, this.height) }))
      .map((view) => ({ ...view, boxes: boxes(view) }))
      .sort((a, b) => b.boxes - a.boxes);
    this.move(room.width / 2 - x * this.scale, room.height / 2 - y * this.scale);
  }

  move(x, y) {
    Object.assign(this, { x, y });
    this.scene.setAttribute("transform", `translate(${x},${y}) scale(${this.scale})`);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    factor = clamp(this.scale * factor, 0.02, 3) / this.scale;
    this.scale *= factor;
    this.move(x - (x - this.x) * factor, y - (y - this.y) * factor);
  }

  listen() {
    this.canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { left, top } = this.canvas.getBoundingClientRect();
      if (event.ctrlKey || event.metaKey) this.zoom(1.003 ** -event.deltaY, event.clientX - left, event.clientY - top);
      else this.move(this.x - event.deltaX, this.y - event.deltaY);
    }, { passive: false });
    onDrag(this.canvas, this, (dx, dy) => this.move(this.x + dx, this.y + dy));
  }
}

// Keeps `state.wasDragged`, so that the click that ends a drag can be ignored.
function onDrag(element, state, move) {
  let start, last;
  element.addEventListener("pointerdown", (event) => { start = last = event; state.wasDragged = false; });
  element.addEventListener("pointermove", (event) => {
    if (!event.buttons || !start) return;
    state.wasDragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > DRAG_PIXELS;
    move(event.clientX - last.clientX, event.clientY - last.clientY);
    last = event;
  });
  element.addEventListener("pointerleave", () => (start = null));
}

// From the bottom of one box to the top of another. Dagre's `bends` lie in turn between two ranks and within one.
function edgePath(from, bends, to) {
  const within = bends.flatMap(({ x }, at) => {
    if (at % 2 === 0) return [];
    const reach = (bends[at + 1].y - bends[at - 1].y - RANK_GAP) / 2;
    return [[x, bends[at].y - reach], [x, bends[at].y + reach]];
  });
  const port = (box, toward, side) =>
    [box.x + clamp((toward - box.x) / 6, -box.width / 3, box.width / 3), box.y + (side * box.height) / 2];
  const points = [port(from, within[0]?.[0] ?? to.x, 1), ...within, port(to, within.at(-1)?.[0] ?? from.x, -1)];
  const curves = points.slice(1).map(([x, y], at) => {
    const [lastX, lastY] = points[at];
    const middle = (lastY + y) / 2;
    if (at + 2 < points.length) return `C${lastX},${middle} ${x},${middle} ${x},${y}`;
    return `C${lastX},${middle} ${x},${middle - 4} ${x},${y - 5}V${y}`; // It ends straight, so the arrow points down.
  });
  return `M${points[0]}${curves.join("")}`;
}
