// Starting up, and going from a route such as "plan/0/calls" to its view.

const COLOURS = ["#3b6fd4", "#d9792b", "#1f9d7a", "#9160cf", "#d1507c", "#2a9bbd", "#a8921f", "#6c9a35"];
const OTHER_KERNELS = "#8b94a3";
const VIEWS = {
  time: { label: "Time", make: timeView, needsRuns: true },
  compiling: { label: "Compiling", make: compilingView, needsRuns: true },
  plan: { label: "Plans", make: planView },
  kernel: { label: "Kernels", make: kernelView },
};

// A page whose plans never ran has no times to show.
const firstView = () => (index.nanoseconds || !index.plans.length ? "time" : "plan");

async function show(route) {
  latestRoute = route;
  const { path: [given, ...parts], options } = parseRoute(route);
  const isKnown = Object.hasOwn(VIEWS, given);
  const name = isKnown ? given : firstView();
  const element = await VIEWS[name].make(options, ...(isKnown ? parts : []));
  if (route !== latestRoute) return; // Another route was chosen while this one was loading.
  const tabs = Object.entries(VIEWS).filter(([, { needsRuns }]) => !(needsRuns && index.isPicture));
  const tab = ([key, { label }]) => link(key, when(key === name, "current"), label);
  fill(document.getElementById("tabs"), tabs.map(tab));
  const view = document.getElementById("view");
  const scrolled = view.querySelector(".list")?.scrollTop ?? 0;
  fill(view, element);
  view.scrollTop = 0;
  view.querySelector(".list")?.scrollTo(0, scrolled);
  if (!index.isPicture) view.querySelector(".list .current")?.scrollIntoView({ block: "nearest" });
  element.onShown?.();
  hideTip();
  document.getElementById("results").hidden = true;
  view.dataset.route = route;
}

// Adds to the index what several views work out from it.
function prepareIndex() {
  const sites = groupBy(index.sites, (site) => site.kernel);
  index.kernels.forEach((kernel, number) =>
    Object.assign(kernel, { number, sites: sites.get(number), backend: sites.get(number)[0].device.split(":")[0] }));
  index.ranked = slowestFirst(index.kernels);
  index.ranked.forEach((kernel, rank) => (kernel.colour = COLOURS[rank] ?? OTHER_KERNELS));
  index.plans.forEach((plan, number) => Object.assign(plan, {
    number, runs: sum(plan.uses, (use) => use.runs), nanoseconds: sum(plan.uses, (use) => use.nanoseconds) }));
  index.plans.filter((plan) => plan.parent == null).forEach((plan, at) => (plan.ordinal = at + 1));
  index.children = groupBy(slowestFirst(index.plans), (plan) => plan.parent);
  index.nanoseconds = sum(index.kernels, (kernel) => kernel.nanoseconds);
  index.hasDevices = new Set(index.sites.map((site) => site.device)).size > 1;
}

function onKey(event) {
  if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    document.getElementById("search").focus();
  }
  const isBack = event.key === "ArrowLeft";
  if (!isBack && event.key !== "ArrowRight") return;
  // The arrows step through a kernel's opts if those are shown, and otherwise through a plan's passes.
  const opt = document.querySelector(".opt.current");
  if (opt) (isBack ? opt.previousSibling : opt.nextSibling)?.click();
  else document.getElementById(isBack ? "previous" : "next")?.click();
}

load("index").then((loaded) => {
  index = loaded;
  prepareIndex();
  document.title = `${index.title} · Treadle`;
  document.getElementById("title").textContent = index.title;
  document.body.classList.toggle("picture", index.isPicture);
  listenForSearches();
  addEventListener("keydown", onKey);
  addEventListener("hashchange", () => show(location.hash.slice(1)));
  return show(location.hash.slice(1));
});
