// The roofline plot: each kernel's speed against its operations for each byte, under what the device can reach.

const PLOT = { width: 420, height: 330, left: 46, right: 12, top: 12, bottom: 40 };

const intensity = (kernel) => kernel.operations / kernel.bytes;
const speed = (kernel) => kernel.operations / kernel.nanoseconds;

// What limits a kernel, and how much of that limit it reaches.
function bound(kernel) {
  const roof = index.roofs[kernel.backend];
  if (!roof || !kernel.nanoseconds || !kernel.bytes) return null;
  const [compute, memory] = [speed(kernel) / roof.compute, kernel.bytes / kernel.nanoseconds / roof.memory];
  return compute > memory ? { limit: "compute", share: compute } : { limit: "memory", share: memory };
}

// A function from a value to a pixel between `from` and `to`. It leaves some room around `values`.
function logarithmicScale(values, from, to) {
  const powers = values.map(Math.log10);
  const low = Math.floor(least(powers, (power) => power) - 0.15);
  const high = most(powers, (power) => power, -Infinity) + 0.35;
  const scale = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = Array.from({ length: Math.floor(high) - low + 1 }, (_, at) => +(10 ** (low + at)).toPrecision(1));
  return Object.assign(scale, { low: 10 ** low, high: 10 ** high, ticks });
}

function roofView(name, { compute, memory }, x, y) {
  const [ridge, start] = [compute / memory, Math.max(x.low, y.low / memory)];
  const [x0, y0, x1, y1] = [x(start), y(start * memory), x(ridge), y(compute)];
  const degrees = (Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI;
  const slope = `translate(${(x0 + 4 * x1) / 5},${(y0 + 4 * y1) / 5}) rotate(${degrees})`;
  return [
    svg("path.roof", { d: `M${x0},${y0}L${x1},${y1}H${x(x.high)}` }),
    svg("text", { x: x(x.high), y: y1 - 7, "text-anchor": "end" }, `${name} ${figure(compute)} GFLOP/s`),
    svg("text", { transform: slope, y: -7, "text-anchor": "middle" }, `${figure(memory)} GB/s`),
  ];
}

function roofline(ranked) {
  const kernels = ranked.filter((kernel) => kernel.operations && kernel.bytes && kernel.nanoseconds);
  if (!kernels.length) return h("p.empty", {}, "No kernel did any arithmetic.");
  const roofs = Object.values(index.roofs);
  const ridges = roofs.flatMap(({ compute, memory }) => [compute / memory / 5, (compute / memory) * 5]);
  const [right, bottom] = [PLOT.width - PLOT.right, PLOT.height - PLOT.bottom];
  // The slowest kernel and those with a thousandth of the time set the scales. Others may be pushed to the edge.
  const notable = kernels.filter((kernel, at) => !at || kernel.nanoseconds > index.nanoseconds / 1000);
  const x = logarithmicScale([...notable.map(intensity), ...ridges], PLOT.left, right);
  const y = logarithmicScale([...notable.map(speed), ...roofs.map((roof) => roof.compute)], bottom, PLOT.top);
  const dot = (kernel) => svg("circle.dot", {
    cx: clamp(x(intensity(kernel)), PLOT.left, right),
    cy: clamp(y(speed(kernel)), PLOT.top, bottom),
    r: 2.5 + 12 * Math.sqrt(kernel.nanoseconds / index.nanoseconds),
    style: `--colour: ${kernel.colour}`,
    onclick: () => go(`kernel/${kernel.number}`),
    onpointermove: (event) => showTip(event, kernelName(kernel), h("div", {},
      `${duration(kernel.nanoseconds)} · ${figure(speed(kernel))} GFLOP/s · ${figure(intensity(kernel))} FLOP/byte`)),
    onpointerleave: hideTip,
  });
  const viewBox = `0 0 ${PLOT.width} ${PLOT.height}`;
  return svg("svg.roofline", { viewBox, role: "img", "aria-label": "Roofline plot" },
    x.ticks.map((tick) => [svg("path.grid", { d: `M${x(tick)},${PLOT.top}V${bottom}` }),
      svg("text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, `${tick}`)]),
    y.ticks.map((tick) => [svg("path.grid", { d: `M${PLOT.left},${y(tick)}H${right}` }),
      svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, `${tick}`)]),
    svg("text", { x: (PLOT.left + right) / 2, y: PLOT.height - 6, "text-anchor": "middle" }, "FLOP per byte"),
    svg("text", { transform: `translate(11,${bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, "GFLOP/s"),
    kernels.map(dot),
    Object.entries(index.roofs).map(([name, roof]) => roofView(name, roof, x, y)));
}
