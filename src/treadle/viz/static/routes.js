// The address. A route such as "kernel/3?tab=nest" holds all that was chosen in a view, for links, reload and Back.

let latestRoute;

function parseRoute(route) {
  const [path, query] = route.split("?");
  return { path: path.split("/").filter(Boolean), options: Object.fromEntries(new URLSearchParams(query)) };
}

function routeTo(path, options = {}) {
  const query = `${new URLSearchParams(Object.entries(options).filter(([, value]) => value != null))}`;
  return path.filter((part) => part != null).join("/") + (query && `?${query}`);
}

// The place in `items` that a part of a route names, if it names one.
const numberIn = (items, text) => (/^\d+$/.test(text) && +text < items.length ? +text : undefined);

// A plan's first use is its busiest, and needs no mention.
const planRoute = (plan, use, ...path) => routeTo(["plan", plan, ...path], { use: use || null });
const siteRoute = ({ plan, use, call }) => planRoute(plan, use, "calls", call);

// A notebook's frame has no address of its own, so there a route is only shown.
function go(route) {
  if (index.isPicture || location.hash === `#${route}`) show(route);
  else location.hash = route;
}

// Adds to the history a change that the view has made in place.
function remember(route) {
  if (route !== latestRoute && !index.isPicture) history.pushState(null, "", `#${route}`);
  latestRoute = document.getElementById("view").dataset.route = route;
}

function rememberOption(path, name, value) {
  remember(routeTo(path, { ...parseRoute(latestRoute).options, [name]: value }));
}

// Buttons of which one is on, kept as option `name` of the view at `path`. `labels` has one for each of its values.
function choice(path, name, labels, onChoose) {
  const values = Object.keys(labels);
  const choose = (chosen) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", values[at] === chosen));
    onChoose(chosen);
  };
  const press = (value) => {
    rememberOption(path, name, value);
    choose(value);
  };
  const buttons = values.map((value) => h("button", { onclick: () => press(value) }, labels[value]));
  const given = parseRoute(latestRoute).options[name];
  choose(values.includes(given) ? given : values[0]);
  return h("div.choice", {}, buttons);
}

function link(route, spec, ...children) {
  const onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(route);
  };
  return h(`a${spec}`, { href: `#${route}`, onclick }, children);
}

// For an address that names a kernel or a plan that the page lacks, as one from another run may.
function notFound(noun, given, items) {
  if (!items.length) return h("p.empty", {}, `No ${noun} was made.`);
  return h("p.empty", {}, `There is no ${noun} “${given}”. This page has ${counted(items.length, noun)}. `,
    link(noun, "", "Open the slowest."));
}
