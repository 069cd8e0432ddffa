// The page's data, and small pieces that every view uses. Strings only ever become text nodes, never markup.

let index; // The part named "index", which every view reads. The others are loaded when they are opened.
const unpacked = new Map();

function load(name) {
  if (!unpacked.has(name)) {
    const packed = atob(document.getElementById(`data-${name}`).textContent);
    const bytes = Uint8Array.from(packed, (character) => character.charCodeAt(0));
    unpacked.set(name, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(name);
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

// `spec` is a tag and its classes, as in "td.number". Attributes that start with "on" are listeners.
function build(namespace, spec, attributes, children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElementNS(namespace, tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

const h = (spec, attributes = {}, ...children) => build("http://www.w3.org/1999/xhtml", spec, attributes, children);
const svg = (spec, attributes = {}, ...children) => build("http://www.w3.org/2000/svg", spec, attributes, children);
const fill = (element, ...children) => element.replaceChildren(...present(children));
const when = (condition, name) => (condition ? `.${name}` : ""); // A class for a `spec`.

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const most = (items, value, floor = 0) => items.reduce((best, item) => Math.max(best, value(item)), floor);
const least = (items, value) => items.reduce((best, item) => Math.min(best, value(item)), Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const distinct = (items) => [...new Set(items)];
const slowestFirst = (items) => [...items].sort((a, b) => b.nanoseconds - a.nanoseconds);
const dotted = (facts) => facts.filter(Boolean).join(" · ");
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

// Numbers.

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

// Three significant digits, or a whole number where those would need an exponent.
function figure(number) {
  if (!number || number >= 999.5) return whole(Math.round(number));
  return number < 0.01 ? "<0.01" : number.toPrecision(3);
}

function scaled(number, step, units) {
  const power = clamp(Math.floor(Math.log(number || 1) / Math.log(step)), 0, units.length - 1);
  return `${power ? figure(number / step ** power) : Math.round(number)} ${units[power]}`;
}

const duration = (nanoseconds) => scaled(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const rate = (amount, nanoseconds) => (nanoseconds ? figure(amount / nanoseconds) : "–");

// Pieces.

function card(spec, title, tools, ...children) {
  return h(`section.card${spec}`, {}, h("div.heading", {}, h("h2", {}, title), h("div.tools", {}, tools)), children);
}

const tile = (label, value, note) =>
  h("div.tile", {}, h("div.label", {}, label), h("div.value", {}, value), h("div.note", {}, note));

const MORE_ROWS = 200;

// A long list shows its `first` rows in `parent`, and in `holder` a button for more.
function appendRows(parent, items, makeRow, first, holder = parent) {
  let shown = 0;
  const more = h("button.more", { onclick: () => add(MORE_ROWS) });
  const add = (count) => {
    more.remove();
    parent.append(...items.slice(shown, shown + count).map(makeRow));
    shown += count;
    more.textContent = `Show more (${whole(items.length - shown)} left)`;
    if (shown < items.length) holder.append(more);
  };
  add(first);
  return holder;
}

// A heading that starts with "#" stands over numbers.
function table(headings, items, makeRow, first = 100) {
  const cells = headings.map((text) => h(`th${when(text[0] === "#", "number")}`, {}, text.replace("#", "")));
  const body = h("tbody");
  const holder = h("div.table", {}, h("table", {}, h("thead", {}, h("tr", {}, cells)), body));
  return appendRows(body, items, makeRow, first, holder);
}

const numberCell = (text) => h("td.number", {}, text);
const shareCell = (share) =>
  h("td.number", {}, h("div.share", {}, h("i", { style: `width: ${100 * share}%` }), h("span", {}, percent(share))));
const kindBadge = (kind) => h(`span.badge.kind-${kind}`, {}, kind);

function showTip(event, ...children) {
  const tip = document.getElementById("tooltip");
  fill(tip, children);
  tip.hidden = false;
  const isLow = event.clientY + tip.offsetHeight + 24 > innerHeight;
  tip.style.left = `${clamp(event.clientX + 14, 8, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${isLow ? event.clientY - tip.offsetHeight - 12 : event.clientY + 16}px`;
}

function hideTip() {
  document.getElementById("tooltip").hidden = true;
}
