// Each compilation: why it was needed, and which line asked for it.

const compilingTime = (compilations) => sum(compilations, ({ start, end }) => end - start);
const sentence = (clause) => `${clause[0].toUpperCase()}${clause.slice(1)}.`;

function compilationRow({ reason, plan, start, end }) {
  const sizes = index.plans[plan]?.sizes ?? [];
  return h("tr", {},
    h("td.reason", {}, sentence(reason),
      sizes.length > 0 && h("div.faint", {}, `For ${sizes.map(rangeLabel).join(", ")}`)),
    h("td.number", {}, plan != null && link(planRoute(plan), "", planName(plan))),
    [duration(start), duration(end - start)].map(numberCell));
}

// A line that compiles again and again stands out, since lines come in the order of their cost.
function compilingView() {
  if (!index.compilations.length) return h("p.empty", {}, "Nothing was compiled while this page was recorded.");
  const lines = slowestFirst([...groupBy(index.compilations, ({ place }) => place)]
    .map(([place, own]) => ({ place, own, nanoseconds: compilingTime(own) })));
  const lineCard = ({ place, own, nanoseconds }) =>
    card(".compilations", `${counted(own.length, "compilation")}, ${duration(nanoseconds)}`, null,
      h("div.padded", {}, stackView(place)), table(["Reason", "#Made", "#Began at", "#Time"], own, compilationRow, 8));
  return appendRows(h("div.page.narrow"), lines, lineCard, 30);
}
