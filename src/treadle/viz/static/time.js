// The first screen: where the time went.

// `sites` added up, with the slowest of them first.
const totalOf = (sites) => ({
  sites: slowestFirst(sites),
  count: sum(sites, (site) => site.count),
  nanoseconds: sum(sites, (site) => site.nanoseconds),
});

// Sites by their line, the slowest first. The work of a line's gradient is counted apart.
function byLine(sites) {
  const key = ({ places: [place] }) => {
    if (place == null) return "";
    const { lines: [innermost], isGradient } = index.places[place];
    return [innermost, ownLine(place).path, ownLine(place).number, isGradient].join();
  };
  return slowestFirst([...groupBy(sites, key).values()].map((own) => ({ place: own[0].places[0], ...totalOf(own) })));
}

// The user's own lines, each with the time of all that it calls, gradients included.
function byCaller(sites) {
  const pairs = sites.flatMap((site) =>
    distinct(linesAt(site.places[0])).filter((line) => !line.isOurs).map((line) => ({ line, site })));
  return slowestFirst([...groupBy(pairs, ({ line }) => line)]
    .map(([line, own]) => ({ line, ...totalOf(own.map(({ site }) => site)) })));
}

function kernelRow(kernel) {
  const lines = byLine(kernel.sites);
  return h("tr.clickable", { onclick: () => go(`kernel/${kernel.number}`) },
    h("td.wide", {},
      h("div.one-line", {}, swatch(kernel), kernel.kind !== "kernel" && kindBadge(kernel.kind), unitBadges(kernel),
        link(`kernel/${kernel.number}`, "", kernelName(kernel))),
      h("div.one-line.under", {}, placeView(lines[0].place),
        lines.length > 1 && h("span.faint", {}, `+${counted(lines.length - 1, "line")}`))),
    shareCell(kernel.nanoseconds / index.nanoseconds),
    [duration(kernel.nanoseconds), whole(kernel.count), rate(kernel.operations, kernel.nanoseconds),
      rate(kernel.bytes, kernel.nanoseconds)].map(numberCell));
}

function lineRow({ line, place, sites, count, nanoseconds }) {
  const label = line ? lineView(line) : placeView(place) ?? h("span.faint", {}, "Written while VIZ was off");
  return h("tr.clickable", { onclick: () => go(siteRoute(sites[0])) },
    h("td.wide", {}, h("div.one-line", {}, label)),
    shareCell(nanoseconds / index.nanoseconds),
    [duration(nanoseconds), whole(count), whole(distinct(sites.map((site) => site.kernel)).length)].map(numberCell));
}

function rankingCard(kernels) {
  const [list, sites] = [h("div.ranking"), index.sites.filter((site) => site.count)];
  const lineTable = (heading, lines) => table([heading, "#Share", "#Time", "#Calls", "#Kernels"], lines, lineRow);
  const lists = {
    kernel: () => table(["Kernel and your line", "#Share", "#Time", "#Calls", "#GFLOP/s", "#GB/s"], kernels, kernelRow),
    line: () => lineTable("Your line", byLine(sites)),
    caller: () => lineTable("Your line, with all that it calls", byCaller(sites)),
  };
  const labels = { kernel: "By kernel", line: "By line", caller: "By caller" };
  return card("", "Where the time went", choice(["time"], "by", labels, (by) => fill(list, lists[by]())), list);
}

function timeView() {
  const ran = index.ranked.filter((kernel) => kernel.count);
  if (!ran.length) {
    const advice = index.plans.length ? ["Plans were made, but none ran. ", link("plan/0", "", "Open the first.")]
      : "Nothing was computed. Tensors are lazy: call realize(), or read a value.";
    return h("p.empty", {}, advice);
  }
  const plans = index.plans.filter((plan) => plan.parent == null);
  const total = (field) => sum(ran, (kernel) => kernel[field]);
  return h("div.page", {},
    h("div.tiles", {},
      tile("In kernels", duration(index.nanoseconds),
        `${counted(total("count"), "call")} of ${counted(ran.length, "kernel")}`),
      tile("Compiling", duration(compilingTime(index.compilations)),
        [`${counted(plans.length, "plan")}, ${counted(sum(plans, (plan) => plan.runs), "run")} · `,
          link("compiling", "", "Why?")]),
      tile("Arithmetic", `${rate(total("operations"), index.nanoseconds)} GFLOP/s`,
        `${rate(total("bytes"), index.nanoseconds)} GB/s, over all kernels`),
      tile("Peak memory", size(index.peakBytes), "tensors and temporaries")),
    h("div.columns", {},
      rankingCard(ran),
      card("", "Roofline", null, h("div.padded", {}, roofline(ran)), h("p.hint", {},
        "A dot's area is its time. The roof is what a large matrix product and a large sum reach here; " +
        "data in cache can pass it."))),
    timelineCard());
}
