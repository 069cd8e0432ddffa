// Search, over kernels, plans, the user's lines and the nodes of every plan.

const MOST_RESULTS = 8;

async function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (...texts) => words.every((word) => texts.some((text) => text.toLowerCase().includes(word)));
  const lines = index.lines.map((line) => matches(line.text, lineLabel(line), line.function));
  const isAtMatch = (place) => place != null && index.places[place].lines.some((line) => lines[line]);

  const kernels = index.ranked.flatMap((kernel) => {
    const place = kernel.sites.flatMap((site) => site.places).find(isAtMatch);
    if (!matches(kernelLabel(kernel), kernel.kind) && place == null) return [];
    return [{ route: `kernel/${kernel.number}`, label: kernelName(kernel), place: place ?? byLine(kernel.sites)[0].place }];
  });
  const all = planTree().map(({ plan }) => plan);
  const plans = all.filter((plan) => matches(planName(plan.number)) || isAtMatch(plan.place))
    .map(({ number, place }) => ({ route: `plan/${number}`, label: planName(number), place }));

  const nodes = new Map();
  for (const { number } of all) {
    if (nodes.size >= MOST_RESULTS) break;
    const { looks, graphs, passes } = await load(`plan-${number}`);
    const found = looks.map(({ name, type }) => matches(name, type));
    graphs.at(-1).nodes.forEach(([look, place], at) => {
      const key = [looks[look].name, looks[look].type, place].join();
      if (!found[look] || nodes.has(key)) return;
      const label = h("code", {}, `${looks[look].name} ${looks[look].type}`);
      nodes.set(key, { route: `plan/${number}/${passes.length - 1}/${at}`, label, place });
    });
  }
  return { Kernels: kernels, Plans: plans, Nodes: [...nodes.values()] };
}

function listenForSearches() {
  const [input, results] = ["search", "results"].map((id) => document.getElementById(id));
  const row = ({ route, label, place }) => link(route, ".item", h("div.one-line", {}, label), h("div.one-line", {}, placeView(place)));
  const update = async () => {
    const query = input.value;
    const groups = query.trim() ? Object.entries(await search(query)).filter(([, found]) => found.length) : null;
    if (query !== input.value) return;
    results.hidden = !groups;
    results.dataset.query = query;
    fill(results, groups?.length ? groups.map(([title, found]) => [h("h3", {}, title), found.slice(0, MOST_RESULTS).map(row)])
      : h("p.empty", {}, "Nothing matches."));
  };
  input.addEventListener("input", update);
  input.addEventListener("focus", update);
  input.addEventListener("keydown", async ({ key }) => {
    if (key === "Escape") results.hidden = true;
    if (key !== "Enter") return;
    await update();
    results.querySelector("a")?.click();
    input.blur();
  });
  addEventListener("click", ({ target }) => target === input || (results.hidden = true));
}
