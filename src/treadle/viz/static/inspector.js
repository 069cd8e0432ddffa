// The panel beside a plan's graph: what a plan, a pass, a node or a call is, and why each stored value was not fused.
// `shown` is always a `ShownPlan`.

const FATES = {
  stored: "Stored in memory.",
  staged: "Staged: computed into a small buffer inside its reader's kernel.",
  inlined: "Inlined: computed where it is used, and never in memory.",
  alias: "It lies in the memory of its source, and costs nothing.",
  input: "In memory before the plan runs.",
  call: "A program of its own.",
  unused: "No kernel needs it.",
};
const MOST_SIZES_LISTED = 8;
const MOST_LINES_LISTED = 12;

const section = (title, ...children) => h("section", {}, h("h3", {}, title), children);

function sizeClassView({ type, values, ...range }) {
  const ran = values.length <= MOST_SIZES_LISTED ? values.map(whole).join("; ")
    : `${whole(values.length)} values, from ${whole(values[0])} to ${whole(values.at(-1))}`;
  return h("div.entry.size-class", {}, h("div", {}, rangeLabel(range), ", as in ", h("code", {}, type)),
    values.length > 0 && h("div.faint", {}, `It ran with ${ran}.`));
}

// What is shown while nothing is selected.
function overview(shown) {
  if (!shown.pass) return [planSummary(shown), storedValues(shown)];
  return [passSummary(shown), shown.isFusion && storedValues(shown)];
}

function planSummary(shown) {
  const { plan, use } = shown;
  const { runs, nanoseconds, place } = plan.uses[use];
  const isBody = plan.parent != null;
  const facts = dotted([
    counted(plan.calls, "call"),
    !isBody && `${size(plan.scratchBytes)} of temporaries`,
    runs > 0 && `${duration(nanoseconds)} in ${counted(runs, isBody ? "iteration" : "run")}`,
    isBody && !plan.isCounted && `at most ${whole(plan.trips)} in each run`,
  ]);
  const compilation = index.compilations.find((each) => each.plan === plan.number);
  return [
    section(planName(plan.number, use), h("p", {}, facts), !index.isPicture && stackView(place), isBody &&
      h("p", {}, link(planRoute(plan.parent, use, "calls", plan.call), "", `In ${planName(plan.parent, use)}`))),
    plan.uses.length > 1 && usesSection(shown),
    compilation && section("Why it was compiled", h("p.reason", {}, sentence(compilation.reason))),
    plan.sizes?.length > 0 && section("Sizes that it serves", plan.sizes.map(sizeClassView)),
  ];
}

function usesSection({ plan, use: current }) {
  const row = ([use, { place, runs, nanoseconds }]) =>
    link(planRoute(plan.number, use, "calls"), `.item.use${when(use === current, "current")}`,
      h("div.one-line", {}, place != null && lineView(ownLine(place))),
      h("div.faint", {}, `${duration(nanoseconds)} · ${whole(runs ?? 0)} ×`));
  return section(`Shared by ${plan.uses.length} places`,
    appendRows(h("div"), [...plan.uses.entries()], row, Math.max(5, current + 1)));
}

// A chip for each op among `nodes`. Removed nodes lie in the graph before the pass.
function changesSection(shown, title, nodes, isBefore) {
  if (!nodes.length) return null;
  const { graphs, passes } = shown.data;
  const graph = graphs[passes[isBefore ? shown.step - 1 : shown.step].graph];
  const byOp = groupBy(nodes, (node) => shown.look(node, graph).name.split(" ")[0]);
  const chip = ([op, own]) => link(shown.sideRoute(isBefore, own[0]), ".chip", `${op} × ${whole(own.length)}`);
  return section(title, h("div.chips", {}, [...byOp].map(chip)));
}

function passSummary(shown) {
  const { name, purpose, nanoseconds, added, removed, rules } = shown.pass;
  const ruleRow = (rule) => h("div.entry.rule", {},
    h("div.spread", {}, h("code", {}, rule.name), `× ${whole(rule.count)}`), h("div.faint", {}, rule.doc));
  const isTimed = shown.step > 0 && nanoseconds != null;
  const isIdle = !shown.isFusion && !added.length && !removed.length;
  return [
    section(name, h("p", {}, purpose), isTimed &&
      h("p.faint", {}, `It took ${duration(nanoseconds)}${isIdle ? ", and neither added nor removed a node" : ""}.`)),
    changesSection(shown, "Added", added, false),
    changesSection(shown, "Removed or merged", removed, true),
    rules.length > 0 && section("Rules that fired", rules.map(ruleRow)),
  ];
}

const reasonsView = ({ data }, node) =>
  h("ul.reasons", {}, (data.reasons[node] ?? []).map((name) => h("li", {}, data.sentences[name])));

function storedValue(shown, node, count = 1) {
  const { name, type } = shown.look(node);
  return h("div.entry.stored-value", {},
    h("div.spread", {}, link(shown.route(shown.fusionStep, node), "", h("code", {}, `${name} ${type}`)),
      h("span.faint", {}, `${count > 1 ? `${count} × ` : ""}${size(shown.data.bytes[node])}`)),
    h("div.one-line", {}, placeView(shown.nodePlace(node))), reasonsView(shown, node));
}

// Equal layers store equal values for equal reasons, so those are listed once. Fusion's own choices come first.
function storedValues(shown) {
  const { bytes, reasons, demands } = shown.data;
  const key = (node) => {
    const [look, place] = shown.last.nodes[node];
    return [look, place, reasons[node]].join();
  };
  const isDemanded = ([node]) => demands.includes(reasons[node]?.[0]);
  const groups = [...groupBy(Object.keys(bytes), key).values()]
    .sort((a, b) => b.length * bytes[b[0]] - a.length * bytes[a[0]]);
  const ordered = [...groups.filter((group) => !isDemanded(group)), ...groups.filter(isDemanded)];
  const row = (group) => storedValue(shown, group[0], group.length);
  return section("Stored values, and why", appendRows(h("div"), ordered, row, 30));
}

const bodyLink = (shown, call, step) =>
  h("p", {}, link(planRoute(call.body, shown.use, step), ".open-body", "Open the body"));

function nodeDetails(shown, node) {
  const { data } = shown;
  const { name, type, device, argument } = shown.look(node, shown.graph);
  const place = shown.nodePlace(node, shown.graph);
  const [, , loop] = data.loops.find(([graph, at]) => graph === shown.graphNumber && at === node) ?? [];
  const calls = shown.callsOf(node);
  const callLink = (at) => h("div.entry", {}, kindBadge(data.calls[at].kind),
    link(shown.route("calls", at), "", h("code", {}, shown.callName(data.calls[at]))));
  return [
    section(name, h("p", {}, h("code", {}, type), ` on ${device}`), argument && h("p", {}, h("code", {}, argument)),
      loop != null && bodyLink(shown, data.calls[loop], shown.step === 0 ? 0 : "calls")),
    place != null && section("Written at", stackView(place)),
    shown.isFusion && section("Fusion", h("p", {}, FATES[data.fates[node]]), reasonsView(shown, node)),
    calls.length > 0 && section("Computed in", calls.map(callLink)),
  ];
}

function kernelLink([number, sites]) {
  const { count, nanoseconds } = totalOf(sites);
  return h("div.entry.spread", {},
    link(`kernel/${number}`, ".open-kernel", kernelName(index.kernels[number])),
    sites[0].count > 0 && h("span.faint", {}, `${whole(count)} × ${duration(nanoseconds / count)}`));
}

function callDetails(shown, call) {
  const sites = call.kind === "loop" ? [] : shown.sites(call);
  const places = shown.places(call);
  const computing = call.nodes.filter((node) => !["view", "leaf"].includes(shown.look(node).kind));
  const byOp = groupBy(computing, (node) => shown.look(node).name);
  const chip = ([name, own]) =>
    link(shown.route(shown.fusionStep, own[0]), ".chip", name, own.length > 1 && ` × ${own.length}`);
  return [
    section(`${call.kind} on ${shown.devices(call)}`, [...groupBy(sites, (site) => site.kernel)].map(kernelLink),
      call.body != null && bodyLink(shown, call, "calls"),
      call.note && h("p", {}, call.note)),
    byOp.size > 0 && section("Computes", h("div.chips", {}, [...byOp].map(chip))),
    call.stored.length > 0 && section("Stores, and why", call.stored.map((node) => storedValue(shown, node))),
    places.length > 0 && section("From your lines", stackView(places[0]),
      places.slice(1, MOST_LINES_LISTED).map((place) => h("div.stack.one-line", {}, placeView(place)))),
  ];
}
