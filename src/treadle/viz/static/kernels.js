// A kernel: its axes, its loops after each opt, its code, and where it is called.

const ROLES = {
  OUTER: "a loop over kernels", DEVICE: "devices", GLOBAL: "the GPU's grid", THREAD: "CPU threads",
  WARP: "a warp's threads", LOCAL: "a GPU block's threads", GROUP_REDUCE: "threads that share a sum",
  LOOP: "serial", REDUCE: "serial reduction", UPCAST: "register copies", UNROLL: "unrolled reduction",
  VECTOR: "SIMD lanes",
};
const AXIS_TEXT = new RegExp(`\\b((?:${Object.keys(ROLES).join("|").toLowerCase()}) \\w+ < [^,\\n]+)`);

const axesView = (axes) => h("div.axes", {}, axes.map(({ name, extent, role }) =>
  h(`div.axis.role-${role}`, { title: `${role}: ${ROLES[role]}` },
    h("b", {}, extent), h("code", {}, name), h("small", {}, role.toLowerCase()))));

// For each line, whether an opt added it or moved it. Equal lines are told apart by how many came before.
function changedLines(text, before) {
  const keys = (lines) => {
    const seen = new Map();
    return lines.split("\n").map((line) => line.trim()).map((line) => {
      seen.set(line, (seen.get(line) ?? 0) + 1);
      return `${seen.get(line)} ${line}`;
    });
  };
  const [old, now] = [keys(before), keys(text)];
  const ranks = (own, other) => new Map(own.filter((key) => other.includes(key)).map((key, rank) => [key, rank]));
  const [oldRanks, newRanks] = [ranks(old, now), ranks(now, old)];
  return now.map((key) => !oldRanks.has(key) || oldRanks.get(key) !== newRanks.get(key));
}

// Loops are coloured by role. The first line only names the kernel, so it is never marked.
function loopsView(text, before) {
  const changed = before ? changedLines(text, before) : [];
  const coloured = (part, at) => (at % 2 ? h(`span.role-${part.split(" ")[0].toUpperCase()}`, {}, part) : part);
  return h("pre.code", {}, text.split("\n").map((line, at) =>
    h(`div${when(at && changed[at], "changed")}`, {}, line.split(AXIS_TEXT).map(coloured))));
}

// A fused kernel is listed under its heaviest line, but its opts belong to the tensor that it stores.
function pastingView({ tensor, maker, place, obstacle, isGiven }) {
  const ending = place == null ? "." : " at";
  if (isGiven) {
    const given = h("p", {}, "They were given to ", h("code", {}, "contiguous"), ending);
    return h("div.pasting", {}, given, stackView(place));
  }
  const owner = tensor && [
    h("p", {}, "They belong to the ", h("code", {}, tensor), " that ", h("code", {}, maker), ` makes${ending}`),
    stackView(place),
  ];
  if (obstacle) return h("div.pasting", {}, owner, h("p.obstacle", {}, obstacle));
  return h("div.pasting", {}, owner,
    h("p.faint", {}, "Add ", h("code", {}, ".contiguous(opts=[…])"), " to that tensor to fix or vary this schedule."));
}

function optsCard({ opts, pasting }) {
  const lines = opts.map((opt) => `    ${opt},\n`).join("");
  const text = h("pre.code.opts", {}, lines ? `opts=[\n${lines}]` : "opts=[]");
  const copy = () => {
    getSelection().selectAllChildren(text);
    document.execCommand("copy"); // The clipboard's own interface is refused in a notebook's frame.
  };
  return card("", "Opts", h("button", { onclick: copy }, "Copy"), pastingView(pasting), text);
}

function stepper(path, steps) {
  const shown = h("div.step");
  const choose = (chosen) => {
    buttons.forEach((button, at) => button.classList.toggle("current", at === chosen));
    requestAnimationFrame(() => {
      const top = buttons[chosen].offsetTop;
      list.scrollTop = clamp(list.scrollTop, top + 40 - list.clientHeight, top - 8);
    });
    fill(shown, axesView(steps[chosen].axes), loopsView(steps[chosen].text, steps[chosen - 1]?.text));
  };
  const press = (at) => {
    rememberOption(path, "step", at);
    choose(at);
  };
  const brief = (opt) => opt.replace(/OptOps\.|AxisType\.|^Opt|[(),']/g, "");
  const buttons = steps.map(({ opt }, at) =>
    h("button.item.opt", { title: opt, onclick: () => press(at) }, opt ? brief(opt) : "as planned"));
  const list = h("div.steps", {}, buttons);
  choose(numberIn(steps, parseRoute(latestRoute).options.step) ?? steps.length - 1);
  return h("div.stepper", {}, list, shown);
}

function codeCard(kernel, details) {
  const [shown, path] = [h("div.listing"), ["kernel", kernel.number]];
  const listing = (text) => (text ? h("pre.code", {}, text) : h("p.empty", {}, details.noCode));
  const views = {
    loops: () => stepper(path, details.steps),
    nest: () => loopsView(details.nest),
    source: () => listing(details.source),
    assembly: () => listing(details.assembly),
  };
  const labels = {
    loops: "Loops after each opt", nest: "Lowered nest", source: details.language ?? "Source", assembly: "Assembly",
  };
  return card("", "Code", choice(path, "tab", labels, (tab) => fill(shown, views[tab]())), shown);
}

function callersCard(kernel) {
  const row = ({ sites: [site], count, nanoseconds }) => h("tr", {},
    h("td.wide", {}, stackView(site.places[0])),
    h("td.number", {}, link(siteRoute(site), "", planName(site.plan, site.use))),
    [whole(count), duration(nanoseconds)].map(numberCell));
  const groups = [...groupBy(kernel.sites, (site) => [site.plan, site.places[0]].join()).values()];
  const totals = slowestFirst(groups.map(totalOf));
  return card("", "Called from", null, table(["Your line", "#In", "#Calls", "#Time"], totals, row, 5));
}

// A roof is what one large kernel reached, so it is no limit to data in cache, or to other instructions.
function roofTile(kernel) {
  const { limit, share } = bound(kernel);
  const bytes = kernel.bytes / kernel.count;
  if (share <= 1) {
    return tile(`Of the ${limit} roof`, `${Math.round(100 * share)}%`, `${figure(intensity(kernel))} FLOP per byte`);
  }
  if (limit === "compute") return tile("Compute roof", "Above it", "faster than a large float32 product");
  if (bytes <= kernel.cacheBytes) return tile("Memory roof", "In cache", `${size(bytes)} need not come from memory`);
  return tile("Memory roof", "Above it", "faster than a large sum");
}

function kernelTiles(kernel) {
  const { count, nanoseconds, operations, bytes } = kernel;
  return h("div.tiles", {},
    tile("Time", duration(nanoseconds),
      `${percent(nanoseconds / index.nanoseconds)} · ${whole(count)} × ${duration(nanoseconds / count)}`),
    tile("Arithmetic", `${rate(operations, nanoseconds)} GFLOP/s`,
      `${scaled(operations / count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP"])} a call`),
    tile("Traffic", `${rate(bytes, nanoseconds)} GB/s`, `${size(bytes / count)} a call`),
    bound(kernel) && roofTile(kernel));
}

async function kernelView(_, given = index.ranked[0]?.number) {
  const kernel = index.kernels[numberIn(index.kernels, given)];
  if (!kernel) return notFound("kernel", given, index.kernels);
  const details = await load(`kernel-${kernel.number}`);
  const row = (each) => link(`kernel/${each.number}`, `.item${when(each === kernel, "current")}`,
    h("div.one-line", {}, swatch(each), kernelName(each)),
    each.count > 0 &&
      h("div.faint.under", {}, `${duration(each.nanoseconds)} · ${percent(each.nanoseconds / index.nanoseconds)}`));
  const facts = [
    distinct(kernel.sites.map((site) => site.device)).join(", "),
    `target ${kernel.target}`,
    kernel.sizes.length > 0 && `for ${kernel.sizes.map(rangeLabel).join(", ")}`,
    details.scratchBytes > 0 && `${size(details.scratchBytes)} staged for each task`,
    !kernel.count && "planned, but not run",
  ];
  return h("div.workspace.two", {},
    h("aside.sidebar", {}, h("h3", {}, "Kernels"),
      appendRows(h("div.list"), index.ranked, row, Math.max(100, index.ranked.indexOf(kernel) + 1))),
    h("div.scrolling", {}, h("div.page", {},
      h("div.facts", {}, h("h1", {}, kernelName(kernel)), kindBadge(kernel.kind), unitBadges(kernel),
        h("span.faint", {}, dotted(facts))),
      kernel.count > 0 && kernelTiles(kernel),
      codeCard(kernel, details),
      h("div.columns.loose", {}, callersCard(kernel), optsCard(details)))));
}
