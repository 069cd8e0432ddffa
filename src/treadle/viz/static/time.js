// The first screen: where the time went.

// Sites by their line, the slowest first. The work of a line's gradient is counted apart.
function byLine(sites) {
  const key = ({ places: [place] }) => place == null ? "" : [index.places[place].lines[0], index.places[place].isGradient].join();
  return [...groupBy(sites, key).values()]
    .map((own) => ({
      place: own[0].places[0],
      sites: own.sort((a, b) => b.nanoseconds - a.nanoseconds),
      count: sum(own, (site) => site.count),
      nanoseconds: sum(own, (site) => site.nanoseconds),
    }))
    .sort((a, b) => b.nanoseconds - a.nanoseconds);
}

const swatch = (kernel) => h("i.swatch", { style: `--colour: ${kernel.colour}` });

function kernelRow(kernel) {
  const lines = byLine(kernel.sites);
  return h("tr.clickable", { onclick: () => go(`kernel/${kernel.number}`) },
    h("td.wide", {},
      h("div.one-line", {}, swatch(kernel), kernel.kind !== "kernel" && kindBadge(kernel.kind),
        link(`kernel/${kernel.number}`, "", kernelName(kernel))),
      h("div.one-line.under", {}, placeView(lines[0].place),
        lines.length > 1 && h("span.faint", {}, `+${counted(lines.length - 1, "line")}`))),
    shareCell(kernel.nanoseconds / index.nanoseconds),
    [duration(kernel.nanoseconds), whole(kernel.count), rate(kernel.operations, kernel.nanoseconds),
      rate(kernel.bytes, kernel.nanoseconds)].map(numberCell));
}

function lineRow({ place, sites, count, nanoseconds }) {
  return h("tr.clickable", { onclick: () => go(`plan/${sites[0].plan}/calls/${sites[0].call}`) },
    h("td.wide", {}, h("div.one-line", {}, placeView(place))),
    shareCell(nanoseconds / index.nanoseconds),
    [duration(nanoseconds), whole(count), whole(new Set(sites.map((site) => site.kernel)).size)].map(numberCell));
}

function timeView() {
  const ran = index.ranked.filter((kernel) => kernel.count);
  if (!ran.length) {
    const advice = index.plans.length ? ["Plans were made, but none ran. ", link("plan/0", "", "Open the first.")]
      : "Nothing was computed. Tensors are lazy: call realize(), or read a value.";
    return h("p.empty", {}, advice);
  }
  const list = h("div.ranking");
  const lists = [
    () => table(["Kernel and your line", "#Share", "#Time", "#Calls", "#GFLOP/s", "#GB/s"], ran, kernelRow),
    () => table(["Your line", "#Share", "#Time", "#Calls", "#Kernels"], byLine(index.sites.filter((site) => site.count)), lineRow),
  ];
  const plans = index.plans.filter((plan) => plan.parent == null);
  const total = (field) => sum(ran, (kernel) => kernel[field]);
  return h("div.page", {},
    h("div.tiles", {},
      tile("In kernels", duration(index.nanoseconds), `${counted(total("count"), "call")} of ${counted(ran.length, "kernel")}`),
      tile("Compiling", duration(sum(index.compilations, ([start, end]) => end - start)),
        `${counted(plans.length, "plan")}, ${counted(sum(plans, (plan) => plan.runs), "run")}`),
      tile("Arithmetic", `${rate(total("operations"), index.nanoseconds)} GFLOP/s`,
        `${rate(total("bytes"), index.nanoseconds)} GB/s, over all kernels`),
      tile("Peak memory", size(index.peakBytes), "tensors and temporaries")),
    h("div.columns", {},
      card("", "Where the time went", choice(["By kernel", "By line"], (chosen) => fill(list, lists[chosen]())), list),
      card("", "Roofline", null, h("div.padded", {}, roofline(ran)), h("p.hint", {},
        "A dot's area is its time. The roof is what a large matrix product and a large sum reach here; data in cache can pass it."))),
    timelineCard());
}
