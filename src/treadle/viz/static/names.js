// How the user's lines, kernels, plans and sizes are named, wherever they appear.

// Lines. A place is a stack of them, innermost first.

const linesAt = (place) => (place == null ? [] : index.places[place].lines.map((line) => index.lines[line]));
const lineLabel = (line) => `${line.file}:${line.number}`;

// Where room is short, the file's name gives way, and never the number.
const shortLineLabel = (line, length) => `${shortened(line.file, length - `:${line.number}`.length)}:${line.number}`;
const whereView = (line) =>
  h("span.where", {}, h("span.file", {}, line.file), h("span.line-number", {}, `:${line.number}`));

function lineView(line, isGradient) {
  return h("span.line", { title: `${line.path}:${line.number} in ${line.function}\n${line.text}` },
    whereView(line), isGradient && h("span.badge", {}, "gradient"), h("code", {}, line.text));
}

// The innermost line that is not in one of Treadle's models, if there is one.
const ownLine = (place) => linesAt(place).find((line) => !line.isOurs) ?? linesAt(place)[0];

// The innermost line. One of Treadle's models is followed by the user's line that runs it.
function placeView(place) {
  if (place == null) return null;
  const [innermost, own] = [linesAt(place)[0], ownLine(place)];
  return [lineView(innermost, index.places[place].isGradient),
    own !== innermost && h("span.caller.brief", { title: own.text }, whereView(own))];
}

function stackView(place) {
  if (place == null) return null;
  const [innermost, ...callers] = linesAt(place);
  return h("div.stack", {}, lineView(innermost, index.places[place].isGradient),
    callers.map((line) => h("div.caller", {}, lineView(line))));
}

// Kernels.

// An extent that varies shows its largest size and a "v".
const extentLabel = ({ extent, size }) => (extent === `${size}` ? extent : `${size}v`);
const kernelLabel = (kernel) => `${kernel.name}[${kernel.axes.map(extentLabel).join("x")}]`;

function kernelName(kernel) {
  const extents = kernel.axes.map((axis, at) =>
    [at > 0 && "x", h("wbr"), h(`span.role-${axis.role}`, {}, extentLabel(axis))]);
  return h("span.kernel-name", { title: kernelLabel(kernel) }, kernel.name, "[", extents, "]");
}

const swatch = (kernel) => h("i.swatch", { style: `--colour: ${kernel.colour}` });
const unitBadges = (kernel) =>
  kernel.units.map((unit) => h("span.badge.unit", { title: "It runs on this matrix unit" }, unit));

// Plans and loops.

// How many iterations a body made in some of its uses. Its `trips` are only a limit, unless it `isCounted`.
function tripsLabel(body, uses = body.uses) {
  if (body.isCounted) return `× ${whole(body.trips)}`;
  const [entries, runs] = [sum(uses, (use) => use.entries), sum(uses, (use) => use.runs)];
  if (!entries || uses.some((use) => use.runs == null)) return `× at most ${whole(body.trips)}`;
  return entries === 1 ? `× ${whole(runs)}` : `× ${whole(runs)} in ${whole(entries)} runs`;
}

function planName(number, use) {
  const plan = index.plans[number];
  if (plan.parent == null) return `Plan ${plan.ordinal}`;
  return `Loop ${tripsLabel(plan, use == null ? plan.uses : [plan.uses[use]])}`;
}

// Sizes that are known only at run time.

const UNBOUNDED = 2 ** 60;

function rangeLabel({ name, low, high }) {
  if (high < UNBOUNDED) return `${name} from ${whole(low)} to ${whole(high)}`;
  return low > -UNBOUNDED ? `${name} from ${whole(low)} up` : `any ${name}`;
}
