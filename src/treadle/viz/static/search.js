// Search, over kernels, plans and the nodes of every plan, by their names, their ops and the user's lines.

const FIRST_RESULTS = 8;
const MATCH_CONTEXT = 24; // Characters.
const LONGEST_UNCUT = 120;

// What can be found is {route, label, words, places}: `label` is always shown, and the rest where they match.

const findableKernels = () => index.ranked.map((kernel) => ({
  route: `kernel/${kernel.number}`,
  label: kernelLabel(kernel),
  words: [kernel.kind, ...kernel.words, ...kernel.units],
  places: distinct(slowestFirst(kernel.sites).flatMap((site) => site.places)),
}));

const findablePlans = () => planTree().map(({ plan }) => ({
  route: planRoute(plan.number),
  label: planName(plan.number),
  words: [],
  places: plan.uses.map((use) => use.place),
}));

// A node is found by its op and type. Those that are alike and from one line are listed once.
async function findableNodes() {
  const found = new Map();
  for (const { plan } of planTree()) {
    const { looks, graphs, passes, places } = await load(`plan-${plan.number}`);
    graphs.at(-1).nodes.forEach(([look, own], at) => {
      const [{ name, type, words }, place] = [looks[look], places[own]?.[0]];
      const key = [name, type, words, place].join();
      if (found.has(key)) return;
      const route = planRoute(plan.number, 0, passes.length - 1, at);
      found.set(key, { route, label: `${name} ${type}`, words: words.split(" "), places: [], place });
    });
  }
  return [...found.values()];
}

const contains = (text, term) => text.toLowerCase().includes(term);
const lineTexts = (line) => [lineLabel(line), line.function, line.text];

// Each term must be in the label, in the words, or in one and the same line. Gives a list of one match or none.
function matchOf({ route, label, words, places, place = places[0] }, terms) {
  const unlabelled = terms.filter((term) => !contains(label, term));
  const shown = words.filter((word) => unlabelled.some((term) => contains(word, term)));
  const rest = unlabelled.filter((term) => !shown.some((word) => contains(word, term)));
  const hasRest = (line) => rest.every((term) => lineTexts(line).some((text) => contains(text, term)));
  const line = rest.length ? places.flatMap(linesAt).find(hasRest) : linesAt(place)[0];
  return rest.length && !line ? [] : [{ route, label, words: shown, line }];
}

// Marks the terms in a text, and cuts long stretches between them, so that no match is out of sight.
function marked(text, terms) {
  const escaped = terms.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const cut = (part) => (text.length > LONGEST_UNCUT && part.length > 3 * MATCH_CONTEXT
    ? `${part.slice(0, MATCH_CONTEXT)} … ${part.slice(-MATCH_CONTEXT)}` : part);
  return text.split(new RegExp(`(${escaped.join("|")})`, "i"))
    .map((part, at) => (at % 2 ? h("mark", {}, part) : cut(part)));
}

function resultRow({ route, label, words, line }, terms) {
  const isInName = line && terms.some((term) => contains(line.function, term));
  const where = line && `${lineLabel(line)}${isInName ? ` in ${line.function}` : ""} `;
  const chips = words.map((word) => h("span.chip", {}, marked(word, terms)));
  return link(route, ".item",
    h("div", {}, h("code.found", {}, marked(label, terms)), chips),
    line && h("div", {}, h("span.faint", {}, marked(where, terms)), h("code", {}, marked(line.text, terms))));
}

async function resultsView(query) {
  const terms = query.toLowerCase().trim().split(/\s+/);
  const groups = [["kernel", findableKernels()], ["plan", findablePlans()], ["node", await findableNodes()]]
    .map(([noun, items]) => ({ noun, found: items.flatMap((item) => matchOf(item, terms)) }))
    .filter(({ found }) => found.length);
  if (!groups.length) return h("p.empty", {}, "Nothing matches.");
  const row = (each) => resultRow(each, terms);
  return groups.map(({ noun, found }) =>
    appendRows(h("section", {}, h("h3", {}, counted(found.length, noun))), found, row, FIRST_RESULTS));
}

function listenForSearches() {
  const [input, results] = ["search", "results"].map((id) => document.getElementById(id));
  const rows = () => [...results.querySelectorAll("a, button")];
  const chosen = () => rows().findIndex((row) => row.classList.contains("current"));
  const choose = (at) => {
    rows().forEach((row, each) => row.classList.toggle("current", each === at));
    rows()[at]?.scrollIntoView({ block: "nearest" });
  };
  const update = async () => {
    const query = input.value;
    if (query !== results.dataset.query) {
      const view = query.trim() ? await resultsView(query) : null;
      if (query !== input.value) return;
      fill(results, view);
      results.dataset.query = query;
      results.scrollTop = 0;
      choose(0);
    }
    results.hidden = !query.trim();
  };
  input.addEventListener("input", update);
  input.addEventListener("focus", update);
  input.addEventListener("keydown", async (event) => {
    if (event.key === "Escape") results.hidden = true;
    if (!["ArrowUp", "ArrowDown", "Enter"].includes(event.key)) return;
    event.preventDefault();
    await update();
    const [at, count] = [chosen(), rows().length];
    if (event.key !== "Enter") return choose((at + count + (event.key === "ArrowUp" ? -1 : 1)) % count);
    const row = rows()[at];
    row?.click();
    if (row?.matches("a")) input.blur();
    else choose(at); // The first of the rows that "Show more" has added.
  });
  addEventListener("click", (event) => {
    if (!event.composedPath().includes(input.parentElement)) results.hidden = true;
  });
}
