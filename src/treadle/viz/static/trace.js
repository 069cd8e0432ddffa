// The timeline in Chrome's trace format, which Perfetto opens.

function sourceOf(place) {
  if (place == null) return {};
  const [innermost, ...callers] = linesAt(place).map((line) => `${lineLabel(line)} ${line.text}`);
  return callers.length ? { source: innermost, callers: callers.join("\n") } : { source: innermost };
}

// The slices of a track must nest, which those of two threads need not. So each goes on the first of its lane's tracks
// that is free.
function tracksOf(name, slices) {
  const tracks = [];
  for (const slice of slices.sort((a, b) => a.start - b.start)) {
    const free = tracks.find((track) => track.slices.at(-1).end <= slice.start);
    if (free) free.slices.push(slice);
    else tracks.push({ name, slices: [slice] });
  }
  return tracks;
}

function chromeTrace() {
  const { calls, runs, compilations, cuts } = timelineEvents(true);
  const byDevice = groupBy(calls, (call) => call.site.device);
  const callSlice = ({ site, start, end }) => {
    const { name, kind } = index.kernels[site.kernel];
    return { start, end, name, cat: kind, args: sourceOf(site.places[0]) };
  };
  const runSlice = ({ run, start, end }) =>
    ({ start, end, name: planName(run.plan), cat: "plan", args: sourceOf(index.plans[run.plan].uses[run.use].place) });
  const compilationSlice = ({ reason, place, start, end }) =>
    ({ start, end, name: "compile", cat: "compile", args: { reason, ...sourceOf(place) } });
  const tracks = [
    ...tracksOf("Plans", [...compilations.map(compilationSlice), ...runs.map(runSlice)]),
    ...devicesUsed().flatMap((device) => tracksOf(device, (byDevice.get(device) ?? []).map(callSlice))),
    ...tracksOf("Not recorded", cuts.map(({ start, end }) => ({ start, end, name: cutNotice(), cat: "cut" }))),
  ];
  // Times are in microseconds. The phases are "C" for a counter, "M" for metadata and "X" for a whole slice.
  const memory = (time, bytes) => ({ ph: "C", pid: 1, name: "Memory", ts: time / 1000, args: { bytes } });
  return {
    displayTimeUnit: "ns",
    traceEvents: [
      { ph: "M", pid: 1, name: "process_name", args: { name: index.title } },
      ...tracks.flatMap(({ name, slices }, at) => [
        { ph: "M", pid: 1, tid: at + 1, name: "thread_name", args: { name } },
        ...slices.map(({ start, end, ...rest }) =>
          ({ ph: "X", pid: 1, tid: at + 1, ts: start / 1000, dur: (end - start) / 1000, ...rest })),
      ]),
      ...runs.flatMap(({ run, start, end }) =>
        [memory(start, run.bytes), memory(end, run.bytes - index.plans[run.plan].scratchBytes)]),
    ],
  };
}

function downloadTrace() {
  // Perfetto 52 refuses a whole trace in which a string ends in a backslash, as a continued line does.
  const text = JSON.stringify(chromeTrace()).replaceAll("\\\\", "\\u005c");
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  h("a", { href, download: "treadle-trace.json" }).click();
}
