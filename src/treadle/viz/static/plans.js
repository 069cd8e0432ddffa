// A plan: its graph after each pass, its calls, and why each stored value was not fused.

const NODE_KINDS = ["input", "leaf", "elementwise", "view", "reduction", "barrier", "call"];
const CALL_KINDS = ["kernel", "copy", "allreduce", "loop", "custom"];
const FATES = {
  stored: "Stored in memory.",
  staged: "Staged: computed into a small buffer inside its reader's kernel.",
  inlined: "Inlined: computed where it is used, and never in memory.",
  alias: "It lies in the memory of its source, and costs nothing.",
  input: "In memory before the plan runs.",
  call: "A program of its own.",
  unused: "No kernel needs it.",
};

// Plans with the slowest first, each followed by the bodies of its loops.
function planTree(parent = null, depth = 0) {
  return (index.children.get(parent) ?? []).flatMap((plan) => [{ plan, depth }, ...planTree(plan.number, depth + 1)]);
}

const section = (title, ...children) => h("section", {}, h("h3", {}, title), children);

const MOST_SIZES_LISTED = 8;

function sizeClassView({ type, values, ...range }) {
  const ran = values.length <= MOST_SIZES_LISTED ? values.map(whole).join("; ")
    : `${whole(values.length)} values, from ${whole(values[0])} to ${whole(values.at(-1))}`;
  return h("div.entry.size-class", {}, h("div", {}, rangeLabel(range), ", as in ", h("code", {}, type)),
    values.length > 0 && h("div.faint", {}, `It ran with ${ran}.`));
}

class PlanView {
  // `step` is "calls" or the number of a pass. With `isBefore`, the graph is the one that the pass was given.
  // Lines and times are those of one `use` of the plan.
  constructor(number, use, data, step, isBefore) {
    Object.assign(this, { number, use, data, step, isBefore, plan: index.plans[number], pass: data.passes[step] });
    this.graphNumber = this.pass && data.passes[step - isBefore].graph;
    this.last = data.graphs.at(-1);
    this.fusionStep = data.passes.length - 1;
    this.graph = data.graphs[this.graphNumber];
    this.callsOfNode = groupBy(data.calls.flatMap((call, at) => call.nodes.map((node) => [node, at])), ([node]) => node);
    this.inspector = h("aside.inspector");
    this.view = this.pass ? this.nodeGraph() : this.callGraph();
    this.element = h("div.workspace", {}, this.sidebar(),
      h("div.stage", {}, this.toolbar(), this.view.element, this.legend()), this.inspector);
  }

  route(step, focus) { return planRoute(this.number, this.use, step, focus); }
  get ownStep() { return `${this.step}${this.isBefore ? "-before" : ""}`; }
  place(own) { return this.data.places[own]?.[this.use]; }
  places(call) { return distinct(call.places.map((own) => this.place(own))).filter((place) => place != null); }
  look(node, graph = this.last) { return this.data.looks[graph.nodes[node][0]]; }
  sites(call) { return index.sites.slice(...call.sites).filter((site) => site.use === this.use); }
  time(call) { return sum(this.sites(call), (site) => site.nanoseconds); }

  devices(call) { return distinct(this.sites(call).map((site) => site.device)).sort().join(", ") || call.device; }

  callName(call) {
    if (call.kind === "loop") return tripsLabel(index.plans[call.body], [index.plans[call.body].uses[this.use]]);
    if (call.kind === "copy" && !call.algorithm) return `to ${call.device}`;
    return call.algorithm ? `(${call.algorithm})` : call.name;
  }

  show(focus) {
    const marked = this.pass && (this.isBefore ? this.pass.removed : this.pass.added);
    this.view.show(focus == null ? marked?.[0] : this.pass ? focus : this.callNodes[focus]);
    this.select(focus);
  }

  select(focus) {
    if (focus == null) this.overview();
    else if (this.pass) this.selectNode(focus);
    else this.selectCall(focus);
  }

  choose(focus) {
    remember(this.route(this.ownStep, focus));
    this.select(focus);
  }

  // Graphs.

  nodeGraph() {
    const [mark, marked] = this.isBefore ? ["removed", new Set(this.pass.removed)] : ["added", new Set(this.pass.added)];
    const outputs = new Set(this.graph.outputs);
    const nodes = this.graph.nodes.map(([, , sources], at) => {
      const { name, type, kind, device } = this.look(at, this.graph);
      const fate = this.step === this.fusionStep && this.data.fates[at];
      const tags = [index.hasDevices && device, ["stored", "staged"].includes(fate) && fate, outputs.has(at) && "result"];
      const classes = `.kind-${kind}${when(marked.has(at), mark)}${when(fate, fate)}`;
      return { sources, classes, labels: [name, type, tags.filter(Boolean).join(" · ")] };
    });
    return new GraphView(nodes, this.graph.folds, "node", (at) => this.choose(at));
  }

  // A small plan is drawn with its inputs. In a large one they would crowd out the calls.
  callGraph() {
    const { calls, inputs, folds } = this.data;
    const [nodes, inputNodes, isSmall] = [[], new Map(), !folds.length && calls.length <= 12];
    const total = this.plan.uses[this.use].nanoseconds;
    this.callNodes = [];
    calls.forEach((call, at) => {
      const own = isSmall ? call.inputs : [];
      for (const input of own.filter((each) => !inputNodes.has(each))) {
        const { name, type, node } = inputs[input];
        inputNodes.set(input, nodes.push({ labels: [name, type], classes: ".kind-input", sources: [], node }) - 1);
      }
      const types = call.stored.map((node) => this.look(node).type);
      const facts = [index.hasDevices ? this.devices(call) : total && duration(this.time(call)), total && percent(this.time(call) / total)];
      const [line] = linesAt(this.places(call)[0]);
      this.callNodes.push(nodes.length);
      nodes.push({
        labels: [shortened(`${call.kind} ${this.callName(call)}`, 26), types[0] && types[0] + (types[1] ? ` +${types.length - 1}` : ""),
          line && shortLineLabel(line, LONGEST_LABEL), facts.filter(Boolean).join(" · ")],
        classes: `.kind-${call.kind}`,
        sources: [...call.sources.map((each) => this.callNodes[each]), ...own.map((each) => inputNodes.get(each))],
        call: at,
        nanoseconds: this.time(call),
      });
    });
    return new GraphView(nodes, folds, "call", (at) =>
      nodes[at].call == null ? go(this.route(this.fusionStep, nodes[at].node)) : this.choose(nodes[at].call));
  }

  // The frame around the graph.

  sidebar() {
    const planRow = ({ plan, depth }) => link(`plan/${plan.number}`, `.item${when(plan.number === this.number, "current")}${when(depth, "nested")}`,
      h("div.spread", {}, h("b", {}, planName(plan.number)), plan.runs > 0 && h("span", {}, duration(plan.nanoseconds))),
      h("div.faint.one-line", {}, counted(plan.calls, "call"), plan.uses[0].place != null && h("span.caller.brief", {}, whereView(ownLine(plan.uses[0].place)))),
      (plan.sizes ?? []).map((each) => h("div.faint.one-line", {}, rangeLabel(each))));
    const passRow = ({ name, added, removed }, at) => link(this.route(at), `.item.pass.spread${when(at === this.step, "current")}`,
      name, h("span", {}, added.length > 0 && h("span.plus", {}, `+${whole(added.length)}`),
        removed.length > 0 && h("span.minus", {}, ` −${whole(removed.length)}`)));
    const tree = planTree();
    const first = Math.max(50, tree.findIndex(({ plan }) => plan.number === this.number) + 1);
    return h("aside.sidebar", {},
      h("h3", {}, "Passes"), h("div", {}, this.data.passes.map(passRow),
        link(this.route("calls"), `.item.pass${when(!this.pass, "current")}`, "calls")),
      (!index.isPicture || tree.length > 1) && [h("h3", {}, "Plans"), appendRows(h("div.list"), tree, planRow, first)]);
  }

  toolbar() {
    const steps = [...this.data.passes.keys(), "calls"];
    const move = (id, label, step) => h("button", { id, disabled: step == null, onclick: () => go(this.route(step)) }, label);
    const side = (label, isBefore) => h("button", { "aria-pressed": `${isBefore === this.isBefore}`,
      onclick: () => go(this.route(`${this.step}${isBefore ? "-before" : ""}`)) }, label);
    const at = steps.indexOf(this.step);
    const amount = this.pass ? counted(this.graph.nodes.length, "node") : counted(this.data.calls.length, "call");
    return h("div.heading", {},
      h("h2", {}, `${planName(this.number, this.use)}: `, h("span", { id: "step" }, this.pass?.name ?? "calls"), h("span.faint", {}, ` ${amount}`)),
      h("div.tools", {},
        this.pass && this.pass.added.length + this.pass.removed.length > 0 && h("div.choice", {}, side("Before", true), side("After", false)),
        move("previous", "← Previous", steps[at - 1]), move("next", "Next →", steps[at + 1])));
  }

  legend() {
    const kinds = (this.pass ? NODE_KINDS : CALL_KINDS).map((kind) => h(`span.key.kind-${kind}`, {}, kind));
    const mark = !this.pass ? this.plan.nanoseconds > 0 && ["hot", "a tenth of the time or more"]
      : this.step === this.fusionStep ? ["stored", "stored"]
      : this.isBefore ? ["removed", "removed by the pass"] : this.step > 0 && ["added", "added by the pass"];
    return h("p.hint", {}, kinds, mark && h(`span.key.outline.${mark[0]}`, {}, mark[1]),
      this.step === this.fusionStep && h("span.key.outline.staged", {}, "staged"));
  }

  // The inspector.

  inspect(...children) {
    fill(this.inspector, h("button.back", { onclick: () => this.choose(null) }, "← Overview"), children);
    this.inspector.scrollTop = 0;
  }

  overview() {
    this.view.select();
    if (!this.pass) fill(this.inspector, this.planSummary(), this.storedValues());
    else fill(this.inspector, this.passSummary(), this.step === this.fusionStep && this.storedValues());
  }

  planSummary() {
    const { plan } = this;
    const { runs, nanoseconds, place } = plan.uses[this.use];
    const isBody = plan.parent != null;
    const facts = [counted(plan.calls, "call"), !isBody && `${size(plan.scratchBytes)} of temporaries`,
      runs > 0 && `${duration(nanoseconds)} in ${counted(runs, isBody ? "iteration" : "run")}`,
      isBody && !plan.isCounted && `at most ${whole(plan.trips)} in each run`];
    const compilation = index.compilations.find((each) => each.plan === this.number);
    return [
      section(planName(this.number, this.use), h("p", {}, facts.filter(Boolean).join(" · ")), !index.isPicture && stackView(place),
        isBody && h("p", {}, link(planRoute(plan.parent, this.use, "calls", plan.call), "", `In ${planName(plan.parent, this.use)}`))),
      plan.uses.length > 1 && this.usesSection(),
      compilation && section("Why it was compiled", h("p.reason", {}, sentence(compilation.reason))),
      plan.sizes?.length > 0 && section("Sizes that it serves", plan.sizes.map(sizeClassView)),
    ];
  }

  usesSection() {
    const row = ([use, { place, runs, nanoseconds }]) => link(planRoute(this.number, use, "calls"), `.item.use${when(use === this.use, "current")}`,
      h("div.one-line", {}, place != null && lineView(ownLine(place))),
      h("div.faint", {}, `${duration(nanoseconds)} · ${whole(runs ?? 0)} ×`));
    return section(`Shared by ${this.plan.uses.length} places`,
      appendRows(h("div"), [...this.plan.uses.entries()], row, Math.max(5, this.use + 1)));
  }

  passSummary() {
    const { name, purpose, nanoseconds, added, removed, rules } = this.pass;
    const changes = (title, nodes, step, suffix) => {
      const graph = this.data.graphs[this.data.passes[step]?.graph];
      const groups = [...groupBy(nodes, (node) => this.look(node, graph).name.split(" ")[0])];
      return nodes.length > 0 && section(title, h("div.chips", {}, groups.map(([op, own]) =>
        link(this.route(`${this.step}${suffix}`, own[0]), ".chip", `${op} × ${whole(own.length)}`))));
    };
    const ruleRow = (rule) => h("div.entry.rule", {},
      h("div.spread", {}, h("code", {}, rule.name), `× ${whole(rule.count)}`), h("div.faint", {}, rule.doc));
    const isIdle = this.step > 0 && this.step < this.fusionStep && !added.length && !removed.length;
    return [
      section(name, h("p", {}, purpose), this.step > 0 && nanoseconds != null &&
        h("p.faint", {}, `It took ${duration(nanoseconds)}${isIdle ? ", and neither added nor removed a node" : ""}.`)),
      changes("Added", added, this.step, ""),
      changes("Removed or merged", removed, this.step - 1, "-before"),
      rules.length > 0 && section("Rules that fired", rules.map(ruleRow)),
    ];
  }

  reasons(node) {
    return h("ul.reasons", {}, (this.data.reasons[node] ?? []).map((name) => h("li", {}, this.data.sentences[name])));
  }

  storedValue(node, count = 1) {
    const { name, type } = this.look(node);
    return h("div.entry.stored-value", {},
      h("div.spread", {}, link(this.route(this.fusionStep, node), "", h("code", {}, `${name} ${type}`)),
        h("span.faint", {}, `${count > 1 ? `${count} × ` : ""}${size(this.data.bytes[node])}`)),
      h("div.one-line", {}, placeView(this.place(this.last.nodes[node][1]))), this.reasons(node));
  }

  // Equal layers store equal values for equal reasons, so those are listed once. Fusion's own choices come first.
  storedValues() {
    const { bytes, reasons, demands } = this.data;
    const isDemanded = ([node]) => demands.includes(reasons[node]?.[0]);
    const key = (node) => [this.last.nodes[node].slice(0, 2), reasons[node]].join();
    const groups = [...groupBy(Object.keys(bytes), key).values()]
      .sort((a, b) => isDemanded(a) - isDemanded(b) || b.length * bytes[b[0]] - a.length * bytes[a[0]]);
    return section("Stored values, and why", appendRows(h("div"), groups, (own) => this.storedValue(own[0], own.length), 30));
  }

  callLink(at) {
    const call = this.data.calls[at];
    return h("div.entry", {}, kindBadge(call.kind), link(this.route("calls", at), "", h("code", {}, this.callName(call))));
  }

  bodyLink(call, step) {
    return h("p", {}, link(planRoute(call.body, this.use, step), ".open-body", "Open the body"));
  }

  selectNode(node) {
    const [{ name, type, device, argument }, place] = [this.look(node, this.graph), this.place(this.graph.nodes[node][1])];
    const [, , loop] = this.data.loops.find(([graph, at]) => graph === this.graphNumber && at === node) ?? [];
    const isFused = this.step === this.fusionStep;
    const calls = isFused ? (this.callsOfNode.get(node) ?? []).map(([, at]) => at) : [];
    this.view.select(node, calls.length ? calls.flatMap((at) => this.data.calls[at].nodes) : null);
    this.inspect(
      section(name, h("p", {}, h("code", {}, type), ` on ${device}`), argument && h("p", {}, h("code", {}, argument)),
        loop != null && this.bodyLink(this.data.calls[loop], this.step === 0 ? 0 : "calls")),
      place != null && section("Written at", stackView(place)),
      isFused && section("Fusion", h("p", {}, FATES[this.data.fates[node]]), this.reasons(node)),
      calls.length > 0 && section("Computed in", calls.map((at) => this.callLink(at))));
  }

  selectCall(at) {
    const call = this.data.calls[at];
    const [sites, places] = [call.kind === "loop" ? [] : this.sites(call), this.places(call)];
    const kernelLink = ([number, own]) => h("div.entry.spread", {},
      link(`kernel/${number}`, ".open-kernel", kernelName(index.kernels[number])),
      own[0].count > 0 && h("span.faint", {}, `${whole(sum(own, (site) => site.count))} × ${
        duration(sum(own, (site) => site.nanoseconds) / sum(own, (site) => site.count))}`));
    const ops = groupBy(call.nodes.filter((node) => !["view", "leaf"].includes(this.look(node).kind)), (node) => this.look(node).name);
    this.view.select(this.callNodes[at]);
    this.inspect(
      section(`${call.kind} on ${this.devices(call)}`, [...groupBy(sites, (site) => site.kernel)].map(kernelLink),
        call.body != null && this.bodyLink(call, "calls"),
        call.note && h("p", {}, call.note)),
      ops.size > 0 && section("Computes", h("div.chips", {}, [...ops].map(([name, own]) =>
        link(this.route(this.fusionStep, own[0]), ".chip", name, own.length > 1 && ` × ${own.length}`)))),
      call.stored.length > 0 && section("Stores, and why", call.stored.map((node) => this.storedValue(node))),
      places.length > 0 && section("From your lines", stackView(places[0]),
        places.slice(1, 12).map((place) => h("div.stack.one-line", {}, placeView(place)))));
  }
}

// The plan or body whose own kernels took longest.
function busiestPlan() {
  const ownTime = ({ number, nanoseconds }) => nanoseconds - sum(index.children.get(number) ?? [], (body) => body.nanoseconds);
  return [...index.plans].sort((a, b) => ownTime(b) - ownTime(a))[0]?.number;
}

async function planView(options, given = busiestPlan(), step = "calls", focus = undefined) {
  const number = numberIn(index.plans, given);
  if (number == null) return notFound("plan", given, index.plans);
  const data = await load(`plan-${number}`);
  const pass = numberIn(data.passes, step.replace("-before", "")) ?? "calls";
  const use = numberIn(index.plans[number].uses, options.use) ?? 0;
  const view = new PlanView(number, use, data, pass, pass > 0 && step.endsWith("-before"));
  return Object.assign(view.element, { onShown: () => view.show(numberIn(view.graph?.nodes ?? data.calls, focus)) });
}
