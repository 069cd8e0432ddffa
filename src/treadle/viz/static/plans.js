// A plan: its graph after each pass, and its calls.

const NODE_KINDS = ["input", "leaf", "elementwise", "view", "reduction", "barrier", "call"];
const CALL_KINDS = ["kernel", "copy", "allreduce", "loop", "custom"];
const MOST_CALLS_WITH_INPUTS = 12; // In a larger plan, the inputs would crowd out the calls.
const LONGEST_CALL_LABEL = 26;

// Plans with the slowest first, each followed by the bodies of its loops.
function planTree(parent = null, depth = 0) {
  return (index.children.get(parent) ?? []).flatMap((plan) => [{ plan, depth }, ...planTree(plan.number, depth + 1)]);
}

// One step of a plan, in one `use`, whose lines and times are shown. `step` is "calls" or the number of a pass. With
// `isBefore`, the graph is the one that the pass was given.
class ShownPlan {
  constructor(number, use, data, step, isBefore) {
    Object.assign(this, { number, use, data, step, isBefore, plan: index.plans[number], pass: data.passes[step] });
    this.graphNumber = this.pass && data.passes[isBefore ? step - 1 : step].graph;
    this.graph = data.graphs[this.graphNumber];
    this.last = data.graphs.at(-1);
    this.fusionStep = data.passes.length - 1;
    this.isFusion = step === this.fusionStep;
  }

  route(step, focus) { return planRoute(this.number, this.use, step, focus); }
  sideRoute(isBefore, focus) { return this.route(`${this.step}${isBefore ? "-before" : ""}`, focus); }
  place(own) { return this.data.places[own]?.[this.use]; }
  places(call) { return distinct(call.places.map((own) => this.place(own))).filter((place) => place != null); }
  look(node, graph = this.last) { return this.data.looks[graph.nodes[node][0]]; }
  nodePlace(node, graph = this.last) { return this.place(graph.nodes[node][1]); }
  sites(call) { return index.sites.slice(...call.sites).filter((site) => site.use === this.use); }
  time(call) { return sum(this.sites(call), (site) => site.nanoseconds); }
  devices(call) { return distinct(this.sites(call).map((site) => site.device)).sort().join(", ") || call.device; }

  callName(call) {
    if (call.kind === "loop") return tripsLabel(index.plans[call.body], [index.plans[call.body].uses[this.use]]);
    if (call.kind === "copy" && !call.algorithm) return `to ${call.device}`;
    return call.algorithm ? `(${call.algorithm})` : call.name;
  }

  // The numbers of the calls that compute a node. Only the nodes of the fused graph have any.
  callsOf(node) {
    return this.isFusion ? [...this.data.calls.keys()].filter((at) => this.data.calls[at].nodes.includes(node)) : [];
  }
}

function callLabels(shown, call) {
  const [type, ...others] = call.stored.map((node) => shown.look(node).type);
  const [line] = linesAt(shown.places(call)[0]);
  const total = shown.plan.uses[shown.use].nanoseconds;
  const time = total && duration(shown.time(call));
  return [
    shortened(`${call.kind} ${shown.callName(call)}`, LONGEST_CALL_LABEL),
    others.length ? `${type} +${others.length}` : type,
    line && shortLineLabel(line, LONGEST_LABEL),
    dotted([index.hasDevices ? shown.devices(call) : time, total && percent(shown.time(call) / total)]),
  ];
}

// What is in focus is the number of a node if a pass is shown, and otherwise that of a call.
class PlanView {
  constructor(shown) {
    this.shown = shown;
    this.inspector = h("aside.inspector");
    this.view = shown.pass ? this.nodeGraph() : this.callGraph();
    this.element = h("div.workspace", {}, planSidebar(shown),
      h("div.stage", {}, planToolbar(shown), this.view.element, planLegend(shown)), this.inspector);
  }

  // The nodes that the pass changed, in the graph that is drawn.
  get changed() {
    const { pass, isBefore } = this.shown;
    return pass && (isBefore ? pass.removed : pass.added);
  }

  show(focus) {
    if (focus == null) this.view.show(this.changed?.[0]);
    else this.view.show(this.shown.pass ? focus : this.callNodes[focus]);
    this.select(focus);
  }

  select(focus) {
    const { shown } = this;
    if (focus == null) {
      this.view.select();
      fill(this.inspector, overview(shown));
    } else if (shown.pass) {
      const companions = shown.callsOf(focus).flatMap((at) => shown.data.calls[at].nodes);
      this.view.select(focus, companions.length ? companions : null);
      this.inspect(nodeDetails(shown, focus));
    } else {
      this.view.select(this.callNodes[focus]);
      this.inspect(callDetails(shown, shown.data.calls[focus]));
    }
  }

  inspect(details) {
    fill(this.inspector, h("button.back", { onclick: () => this.choose(null) }, "← Overview"), details);
    this.inspector.scrollTop = 0;
  }

  choose(focus) {
    remember(this.shown.sideRoute(this.shown.isBefore, focus));
    this.select(focus);
  }

  nodeGraph() {
    const { shown } = this;
    const mark = shown.isBefore ? "removed" : "added";
    const [changed, outputs] = [new Set(this.changed), new Set(shown.graph.outputs)];
    const nodes = shown.graph.nodes.map(([, , sources], at) => {
      const { name, type, kind, device } = shown.look(at, shown.graph);
      const fate = shown.isFusion && shown.data.fates[at];
      const isInMemory = fate === "stored" || fate === "staged";
      const tags = dotted([index.hasDevices && device, isInMemory && fate, outputs.has(at) && "result"]);
      const classes = `.kind-${kind}${when(changed.has(at), mark)}${when(fate, fate)}`;
      return { sources, classes, labels: [name, type, tags] };
    });
    return new GraphView(nodes, shown.graph.folds, "node", (at) => this.choose(at));
  }

  // A small plan is drawn with its inputs, so `callNodes` says which node is each call's.
  callGraph() {
    const { shown } = this;
    const { calls, inputs, folds } = shown.data;
    const isSmall = !folds.length && calls.length <= MOST_CALLS_WITH_INPUTS;
    const [nodes, inputNodes] = [[], new Map()];
    this.callNodes = [];
    calls.forEach((call, at) => {
      const own = isSmall ? call.inputs : [];
      for (const input of own.filter((each) => !inputNodes.has(each))) {
        const { name, type, node } = inputs[input];
        inputNodes.set(input, nodes.length);
        nodes.push({ labels: [name, type], classes: ".kind-input", sources: [], node });
      }
      this.callNodes.push(nodes.length);
      nodes.push({
        labels: callLabels(shown, call),
        classes: `.kind-${call.kind}`,
        sources: [...call.sources.map((each) => this.callNodes[each]), ...own.map((each) => inputNodes.get(each))],
        call: at,
        nanoseconds: shown.time(call),
      });
    });
    return new GraphView(nodes, folds, "call", (at) =>
      nodes[at].call == null ? go(shown.route(shown.fusionStep, nodes[at].node)) : this.choose(nodes[at].call));
  }
}

// The frame around the graph.

function planSidebar(shown) {
  const planRow = ({ plan, depth }) => {
    const { place } = plan.uses[0];
    return link(`plan/${plan.number}`, `.item${when(plan === shown.plan, "current")}${when(depth, "nested")}`,
      h("div.spread", {},
        h("b", {}, planName(plan.number)), plan.runs > 0 && h("span", {}, duration(plan.nanoseconds))),
      h("div.faint.one-line", {},
        counted(plan.calls, "call"), place != null && h("span.caller.brief", {}, whereView(ownLine(place)))),
      (plan.sizes ?? []).map((each) => h("div.faint.one-line", {}, rangeLabel(each))));
  };
  const passRow = ({ name, added, removed }, at) =>
    link(shown.route(at), `.item.pass.spread${when(at === shown.step, "current")}`, name,
      h("span", {}, added.length > 0 && h("span.plus", {}, `+${whole(added.length)}`),
        removed.length > 0 && h("span.minus", {}, ` −${whole(removed.length)}`)));
  const tree = planTree();
  const first = Math.max(50, tree.findIndex(({ plan }) => plan === shown.plan) + 1);
  const listsPlans = !index.isPicture || tree.length > 1;
  return h("aside.sidebar", {},
    h("h3", {}, "Passes"), h("div", {}, shown.data.passes.map(passRow),
      link(shown.route("calls"), `.item.pass${when(!shown.pass, "current")}`, "calls")),
    listsPlans && [h("h3", {}, "Plans"), appendRows(h("div.list"), tree, planRow, first)]);
}

function planToolbar(shown) {
  const { pass, data } = shown;
  const steps = [...data.passes.keys(), "calls"];
  const at = steps.indexOf(shown.step);
  const move = (id, label, step) =>
    h("button", { id, disabled: step == null, onclick: () => go(shown.route(step)) }, label);
  const side = (label, isBefore) => h("button",
    { "aria-pressed": `${isBefore === shown.isBefore}`, onclick: () => go(shown.sideRoute(isBefore)) }, label);
  const amount = pass ? counted(shown.graph.nodes.length, "node") : counted(data.calls.length, "call");
  const hasChanges = pass && pass.added.length + pass.removed.length > 0;
  return h("div.heading", {},
    h("h2", {}, `${planName(shown.number, shown.use)}: `,
      h("span", { id: "step" }, pass?.name ?? "calls"), h("span.faint", {}, ` ${amount}`)),
    h("div.tools", {},
      hasChanges && h("div.choice", {}, side("Before", true), side("After", false)),
      move("previous", "← Previous", steps[at - 1]), move("next", "Next →", steps[at + 1])));
}

function outlineKeys({ plan, pass, step, isFusion, isBefore }) {
  const key = (mark, label) => h(`span.key.outline.${mark}`, {}, label);
  if (!pass) return plan.nanoseconds > 0 && key("hot", "a tenth of the time or more");
  if (isFusion) return [key("stored", "stored"), key("staged", "staged")];
  if (isBefore) return key("removed", "removed by the pass");
  return step > 0 && key("added", "added by the pass");
}

function planLegend(shown) {
  const kinds = (shown.pass ? NODE_KINDS : CALL_KINDS).map((kind) => h(`span.key.kind-${kind}`, {}, kind));
  return h("p.hint", {}, kinds, outlineKeys(shown));
}

// The plan or body whose own kernels took longest.
function busiestPlan() {
  const ownTime = ({ number, nanoseconds }) =>
    nanoseconds - sum(index.children.get(number) ?? [], (body) => body.nanoseconds);
  return [...index.plans].sort((a, b) => ownTime(b) - ownTime(a))[0]?.number;
}

async function planView(options, given = busiestPlan(), step = "calls", focus = undefined) {
  const number = numberIn(index.plans, given);
  if (number == null) return notFound("plan", given, index.plans);
  const data = await load(`plan-${number}`);
  const pass = numberIn(data.passes, step.replace("-before", "")) ?? "calls";
  const use = numberIn(index.plans[number].uses, options.use) ?? 0;
  const shown = new ShownPlan(number, use, data, pass, pass > 0 && step.endsWith("-before"));
  const view = new PlanView(shown);
  return Object.assign(view.element, { onShown: () => view.show(numberIn(shown.graph?.nodes ?? data.calls, focus)) });
}
