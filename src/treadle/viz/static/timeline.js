// The timeline: a lane of calls for each device, and memory beneath.

const LANE = { labels: 72, axis: 22, height: 24, gap: 6, memory: 64 }; // Pixels.
const SHORTEST_VIEW = 500; // Nanoseconds.

// A run lists its calls as flat triples, to keep the page small. A lap's `start` is within its run.
const LAP_FIELDS = 3;

function lapsOf(run) {
  return Array.from({ length: run.laps.length / LAP_FIELDS }, (_, at) => {
    const [site, start, nanoseconds] = run.laps.slice(LAP_FIELDS * at, LAP_FIELDS * (at + 1));
    return { site: index.sites[site], start, end: start + nanoseconds };
  });
}

// What to say if the timeline was full before the program ended.
function cutNotice() {
  const shown = sum(index.runs, (run) => run.laps.length / LAP_FIELDS);
  const made = sum(index.kernels, (kernel) => kernel.count);
  return shown < made ? `Only the first ${whole(shown)} of ${whole(made)} calls are in the timeline` : null;
}

// From the last call that the timeline has, to the end of the last run.
const unrecorded = (calls) => (cutNotice() ? [{ start: calls.at(-1)?.end ?? 0, end: index.end, isCut: true }] : []);

// Every recorded call, in order. Unless `isWallClock`, the time between runs is taken out.
function timelineEvents(isWallClock) {
  const [calls, runs] = [[], []];
  for (const run of index.runs) {
    const laps = lapsOf(run);
    let { start, end } = run;
    let origin = run.start; // Where the run's own clock is at zero.
    if (!isWallClock) { // Its first call follows the last call of the run before.
      start = runs.at(-1)?.end ?? 0;
      origin = start - (laps[0]?.start ?? 0);
      end = origin + (laps.at(-1)?.end ?? 0);
    }
    runs.push({ run, start, end });
    for (const lap of laps) calls.push({ site: lap.site, start: origin + lap.start, end: origin + lap.end });
  }
  if (!isWallClock) return { calls, runs, compilations: [], cuts: [] };
  return { calls, runs, compilations: index.compilations, cuts: unrecorded(calls) };
}

const devicesUsed = () =>
  distinct(index.sites.filter((site) => site.count).map((site) => site.device))
    .sort((a, b) => a.localeCompare(b, "en", { numeric: true }));

// An event is a call (with a `site`), a run, a stretch that was not recorded, or a compilation.
function appearance({ site, run, isCut }) {
  if (site) return { colour: index.kernels[site.kernel].colour, label: index.kernels[site.kernel].name };
  if (run) return { colour: "--plan", label: planName(run.plan) };
  return isCut ? { colour: "--border", label: "not recorded" } : { colour: "--compile", label: "compile" };
}

class Timeline {
  constructor() {
    this.canvas = h("canvas.timeline", {
      onpointermove: (event) => this.hover(event),
      onpointerleave: hideTip,
      onclick: (event) => {
        if (!this.wasDragged) this.open(this.at(event));
      },
      ondblclick: () => this.look(0, this.total),
    });
    this.canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(1.004 ** event.deltaY, this.time(event.offsetX));
    }, { passive: false });
    onDrag(this.canvas, this, (dx) => this.look(this.start - (dx * this.length) / this.width, this.length));
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  setClock(isWallClock) {
    const { calls, runs, compilations, cuts } = timelineEvents(isWallClock);
    const byDevice = groupBy(calls, (call) => call.site.device);
    const plans = { name: "Plans", events: [...compilations, ...runs] };
    this.lanes = [plans, ...devicesUsed().map((name) => ({ name, events: [...byDevice.get(name) ?? [], ...cuts] }))];
    Object.assign(this, { runs, total: most([...plans.events, ...cuts], ({ end }) => end, 1) });
    this.canvas.style.height = `${this.top(this.lanes.length) + LANE.memory + 2}px`;
    this.look(0, this.total);
  }

  get width() { return this.canvas.clientWidth - LANE.labels; }
  top(lane) { return LANE.axis + lane * (LANE.height + LANE.gap); }
  x(time) { return LANE.labels + clamp((time - this.start) / this.length, 0, 1) * this.width; }
  time(x) { return this.start + ((x - LANE.labels) / this.width) * this.length; }

  look(start, length) {
    this.length = Math.min(length, this.total);
    this.start = clamp(start, 0, this.total - this.length);
    this.draw();
  }

  zoom(factor, around = this.start + this.length / 2) {
    factor = Math.max(factor, SHORTEST_VIEW / this.length);
    this.look(around - (around - this.start) * factor, this.length * factor);
  }

  // The event under the pointer, or within two pixels of it.
  at({ offsetX, offsetY }) {
    const [lane, time] = [Math.floor((offsetY - LANE.axis) / (LANE.height + LANE.gap)), this.time(offsetX)];
    if (lane < 0 || offsetX < LANE.labels) return undefined;
    if (lane >= this.lanes.length) return this.runs.findLast(({ start }) => start <= time);
    const within = (slack) =>
      this.lanes[lane].events.find(({ start, end }) => start - slack <= time && time <= end + slack);
    return within(0) ?? within((2 * this.length) / this.width);
  }

  open(event) {
    if (event?.site) go(`kernel/${event.site.kernel}`);
    else if (event?.run) go(planRoute(event.run.plan, event.run.use));
    else if (event?.reason) go(event.plan == null ? "compiling" : planRoute(event.plan));
  }

  hover(pointer) {
    const event = this.at(pointer);
    if (!event) return hideTip();
    const [{ site, run }, taken] = [event, duration(event.end - event.start)];
    if (site) return showTip(pointer, kernelName(index.kernels[site.kernel]), ` ${taken}`, stackView(site.places[0]));
    if (event.isCut) return showTip(pointer, `${cutNotice()}.`);
    if (!run) {
      const reason = h("div", {}, sentence(event.reason));
      return showTip(pointer, h("b", {}, "Compiling"), ` ${taken}`, reason, stackView(event.place));
    }
    const plan = index.plans[run.plan];
    showTip(pointer, h("b", {}, planName(run.plan)), ` ${taken}`, stackView(plan.uses[run.use].place),
      h("div", {}, `${size(run.bytes)} live, of which ${size(plan.scratchBytes)} are temporaries`));
  }

  draw() {
    const { canvas } = this;
    if (this.width <= 0) return;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const [pen, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
    const ink = (name) => (pen.fillStyle = name.startsWith("--") ? style.getPropertyValue(name) : name);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    this.drawAxis(pen, ink);
    this.lanes.forEach((lane, at) => this.drawLane(pen, ink, lane, this.top(at)));
    this.drawMemory(pen, ink, this.top(this.lanes.length));
  }

  drawAxis(pen, ink) {
    const power = 10 ** Math.floor(Math.log10(this.length / 6));
    const step = power * [1, 2, 5, 10].find((factor) => this.length / (power * factor) < 9);
    const [unit, name] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([each]) => step * 10 >= each) ?? [1, "ns"];
    for (let time = Math.ceil(this.start / step) * step; time < this.start + this.length; time += step) {
      ink("--border");
      pen.fillRect(this.x(time), 4, 1, this.canvas.clientHeight);
      ink("--faint");
      const label = `${whole(time / unit)} ${name}`;
      const left = this.x(time) + 4;
      if (left + pen.measureText(label).width < this.canvas.clientWidth) pen.fillText(label, left, 13);
    }
  }

  drawLane(pen, ink, { name, events }, top) {
    ink("--faint");
    pen.fillText(name, 0, top + 16);
    let painted = 0;
    for (const event of events) {
      const { start, end } = event;
      if (end < this.start || start > this.start + this.length) continue;
      // A pixel shows the call at its middle, or failing that any call within it.
      const left = Math.round(this.x(start));
      const width = Math.round(this.x(end)) - left;
      if (!width && left + 1 === painted) continue;
      painted = left + Math.max(width, 1);
      const { colour, label } = appearance(event);
      ink(colour);
      pen.fillRect(left, top, width > 4 ? width - 1 : Math.max(width, 1), LANE.height);
      if (width > 40 && pen.measureText(label).width < width - 10) {
        ink(event.site ? "#fff" : "--text");
        pen.fillText(label, left + 5, top + 16);
      }
    }
  }

  drawMemory(pen, ink, top) {
    const peak = most(this.runs, ({ run }) => run.bytes, 1);
    const y = (bytes) => top + LANE.memory * (1 - bytes / peak);
    this.runs.forEach(({ run, start, end }, at) => {
      const [kept, left] = [run.bytes - index.plans[run.plan].scratchBytes, Math.round(this.x(start))];
      ink("--memory");
      pen.fillRect(left, y(kept), Math.round(this.x(this.runs[at + 1]?.start ?? end)) - left, y(0) - y(kept));
      ink("--temporaries");
      pen.fillRect(left, y(run.bytes), Math.ceil(this.x(end) - this.x(start)), y(kept) - y(run.bytes));
    });
    ink("--faint");
    ["Memory,", "up to", size(peak)].forEach((text, at) => pen.fillText(text, 0, top + 22 + 14 * at));
  }
}

function timelineCard() {
  const timeline = new Timeline();
  const key = (name, label) => h("span.key", { style: `--colour: var(--${name})` }, label);
  return card("", "Timeline", [
    choice(["time"], "clock", { runs: "Runs only", wall: "Wall clock" },
      (clock) => timeline.setClock(clock === "wall")),
    h("button", { title: "Zoom out", onclick: () => timeline.zoom(3) }, "−"),
    h("button", { title: "Zoom in", onclick: () => timeline.zoom(1 / 3) }, "+"),
    h("button", { id: "export", title: "For ui.perfetto.dev", onclick: downloadTrace }, "Export Chrome trace"),
  ], h("div.padded", {}, timeline.canvas), h("p.hint", {}, key("memory", "tensors"), key("temporaries", "temporaries"),
    "Ctrl and scroll zooms, dragging pans, and a click opens. ",
    cutNotice() && h("b", {}, `${cutNotice()}. The totals count all.`)));
}
