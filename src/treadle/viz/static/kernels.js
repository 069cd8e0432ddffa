// A kernel: its axes, its loops after each opt, its code, and where it is called.

const ROLES = {
  OUTER: "a loop over kernels", DEVICE: "devices", GLOBAL: "the GPU's grid", THREAD: "CPU threads", WARP: "a warp's threads",
  LOCAL: "a GPU block's threads", GROUP_REDUCE: "threads that share a sum", LOOP: "serial", REDUCE: "serial reduction",
  UPCAST: "register copies", UNROLL: "unrolled reduction", VECTOR: "SIMD lanes",
};
const AXIS_TEXT = new RegExp(`\\b((?:${Object.keys(ROLES).join("|").toLowerCase()}) \\w+ < [^,\\n]+)`);

const axesView = (axes) => h("div.axes", {}, axes.map(({ name, extent, role }) =>
  h(`div.axis.role-${role}`, { title: `${role}: ${ROLES[role]}` }, h("b", {}, extent), h("code", {}, name), h("small", {}, role.toLowerCase()))));

// Loops are coloured by role. Lines that `before` lacks are marked.
function loopsView(text, before) {
  const old = before && new Set(before.split("\n").map((line) => line.trim()));
  const coloured = (part, at) => (at % 2 ? h(`span.role-${part.split(" ")[0].toUpperCase()}`, {}, part) : part);
  return h("pre.code", {}, text.split("\n").map((line, at) =>
    h(`div${when(old && at && !old.has(line.trim()), "changed")}`, {}, line.split(AXIS_TEXT).map(coloured))));
}

function optsCard({ opts }) {
  const text = h("pre.code.opts", {}, opts.length ? `opts=[\n${opts.map((opt) => `    ${opt},\n`).join("")}]` : "opts=[]");
  const copy = () => {
    getSelection().selectAllChildren(text);
    document.execCommand("copy"); // The clipboard's own interface is refused in a notebook's frame.
  };
  return card("", "Opts", h("button", { onclick: copy }, "Copy"), text,
    h("p.hint", {}, "Paste them into ", h("code", {}, "t.contiguous(opts=[…])"), " to fix or vary this schedule."));
}

function stepper(steps) {
  const shown = h("div.step");
  const choose = (chosen) => {
    buttons.forEach((button, at) => button.classList.toggle("current", at === chosen));
    requestAnimationFrame(() => {
      const top = buttons[chosen].offsetTop;
      list.scrollTop = clamp(list.scrollTop, top + 40 - list.clientHeight, top - 8);
    });
    fill(shown, axesView(steps[chosen].axes), loopsView(steps[chosen].text, steps[chosen - 1]?.text));
  };
  const brief = (opt) => opt.replace(/OptOps\.|AxisType\.|^Opt|[(),']/g, "");
  const buttons = steps.map(({ opt }, at) => h("button.item.opt", { title: opt, onclick: () => choose(at) }, opt ? brief(opt) : "as planned"));
  const list = h("div.steps", {}, buttons);
  choose(steps.length - 1);
  return h("div.stepper", {}, list, shown);
}

function codeCard(details) {
  const shown = h("div.listing");
  const listing = (text) => (text ? h("pre.code", {}, text) : h("p.empty", {}, details.noCode));
  const views = [() => stepper(details.steps), () => loopsView(details.nest), () => listing(details.source), () => listing(details.assembly)];
  const tabs = ["Loops after each opt", "Lowered nest", details.language ?? "Source", "Assembly"];
  return card("", "Code", choice(tabs, (chosen) => fill(shown, views[chosen]())), shown);
}

function callersCard(kernel) {
  const row = (sites) => {
    const { plan, call, places } = sites[0];
    return h("tr", {},
      h("td.wide", {}, places.length ? stackView(places[0]) : placeView(null)),
      h("td.number", {}, link(`plan/${plan}/calls/${call}`, "", planName(plan))),
      [whole(sum(sites, (site) => site.count)), duration(sum(sites, (site) => site.nanoseconds))].map(numberCell));
  };
  const time = (sites) => sum(sites, (site) => site.nanoseconds);
  const groups = [...groupBy(kernel.sites, (site) => [site.plan, site.places[0]].join()).values()].sort((a, b) => time(b) - time(a));
  return card("", "Called from", null, table(["Your line", "#In", "#Calls", "#Time"], groups, row, 5));
}

function kernelTiles(kernel) {
  const { count, nanoseconds, operations, bytes } = kernel;
  const limit = bound(kernel);
  return h("div.tiles", {},
    tile("Time", duration(nanoseconds), `${percent(nanoseconds / index.nanoseconds)} · ${whole(count)} × ${duration(nanoseconds / count)}`),
    tile("Arithmetic", `${rate(operations, nanoseconds)} GFLOP/s`, `${scaled(operations / count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP"])} a call`),
    tile("Traffic", `${rate(bytes, nanoseconds)} GB/s`, `${size(bytes / count)} a call`),
    limit && tile(`Of the ${limit.limit} roof`, `${Math.round(100 * limit.share)}%`, `${figure(intensity(kernel))} FLOP per byte`));
}

async function kernelView(number = index.ranked[0]?.number) {
  const kernel = index.kernels[number];
  if (!kernel) return h("p.empty", {}, "No kernel was made.");
  const details = await load(`kernel-${number}`);
  const row = (each) => link(`kernel/${each.number}`, `.item${when(each === kernel, "current")}`,
    h("div.one-line", {}, swatch(each), kernelName(each)),
    each.count > 0 && h("div.faint.under", {}, `${duration(each.nanoseconds)} · ${percent(each.nanoseconds / index.nanoseconds)}`));
  const facts = [[...new Set(kernel.sites.map((site) => site.device))].join(", "), `target ${kernel.target}`,
    details.scratchBytes > 0 && `${size(details.scratchBytes)} staged for each task`, !kernel.count && "planned, but not run"];
  return h("div.workspace.two", {},
    h("aside.sidebar", {}, h("h3", {}, "Kernels"),
      appendRows(h("div.list"), index.ranked, row, Math.max(100, index.ranked.indexOf(kernel) + 1))),
    h("div.scrolling", {}, h("div.page", {},
      h("div", {}, h("h1", {}, kernelName(kernel)), kindBadge(kernel.kind), h("span.faint", {}, facts.filter(Boolean).join(" · "))),
      kernel.count > 0 && kernelTiles(kernel),
      codeCard(details),
      h("div.columns.loose", {}, callersCard(kernel), optsCard(details)))));
}
