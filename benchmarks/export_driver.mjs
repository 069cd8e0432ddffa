// Times MiniLM on one thread, as the export "model" and in onnxruntime-web, by turns. The arguments are the ONNX file,
// the length of the text, the rounds and the seconds of each. It prints each one's best median, and how far they differ.

import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import { load } from "./model.mjs";

const [path, length, rounds, seconds] = process.argv.slice(2), shape = [1, Number(length)];
const filled = (value) => BigInt64Array.from({ length }, (_, at) => BigInt(value(at)));
const texts = { input_ids: filled((at) => 1000 + 97 * at), attention_mask: filled(() => 1), token_type_ids: filled(() => 0) };
const inputs = (make) => Object.fromEntries(Object.entries(texts).map(([name, data]) => [name, make(data)]));

ort.env.wasm.numThreads = 1;
const model = await load(), session = await ort.InferenceSession.create(readFileSync(path));
const ours = inputs((data) => ({ data, shape })), theirs = inputs((data) => new ort.Tensor("int64", data, shape));
const engines = [() => model.run(ours), () => session.run(theirs)], best = [Infinity, Infinity];
for (let round = 0; round < rounds; round++) {
  for (const [number, call] of engines.entries()) {
    const times = [];
    for (const end = performance.now() + 1000 * seconds; performance.now() < end; ) {
      const start = performance.now();
      await call();
      times.push((performance.now() - start) / 1000);
    }
    best[number] = Math.min(best[number], times.sort((a, b) => a - b)[times.length >> 1]);
  }
}
const [first, second] = [(await engines[0]()).last_hidden_state.data, (await engines[1]()).last_hidden_state.data];
console.log(...best, first.reduce((most, value, at) => Math.max(most, Math.abs(value - second[at])), 0));
