// A function that Treadle exported, for Node and browsers:
//
//   const model = await load();
//   const { output } = model.run({ x: { data: new Float32Array(64), shape: [1, 64] } });

const EXPORT = $EXPORT;

// 16-bit floats cross as their bits, and complex numbers as pairs.
const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array, uint8: Uint8Array,
  uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array, float16: Uint16Array, bfloat16: Uint16Array,
  float32: Float32Array, float64: Float64Array, complex64: Float32Array, complex128: Float64Array,
};
// The layout of the header's treadle_tensor and treadle_error.
const RANK = 8 * EXPORT.mostAxes, DTYPE = RANK + 4, DATA = RANK + 8, TENSOR_BYTES = RANK + 16, ERROR_BYTES = 512;

const lengthOf = (dtype, shape) => shape.reduce((total, size) => total * size, dtype.startsWith("complex") ? 2 : 1);

async function read(name) {
  const url = new URL(encodeURIComponent(name), import.meta.url);
  if (url.protocol === "file:") return (await import("node:fs/promises")).readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error("cannot fetch " + url + ": status " + response.status);
  return response.arrayBuffer();
}

class Model {
  #exports;
  #instance;
  #error;
  #tensors;
  #blocks = [];

  constructor(exports, weights) {
    this.#exports = exports;
    const { inputs, outputs, state, needs } = JSON.parse(this.#text(exports[EXPORT.prefix + "_describe"]()));
    Object.assign(this, { inputs, outputs, needs, states: state });
    this.#error = this.#allocate(ERROR_BYTES + TENSOR_BYTES * (inputs.length + outputs.length + 1));
    this.#tensors = this.#error + ERROR_BYTES;
    let file = 0;
    if (weights) {
      file = this.#allocate(64 + weights.byteLength);
      this.#view.setBigInt64(file, BigInt(weights.byteLength), true);
      new Uint8Array(this.#view.buffer).set(new Uint8Array(weights), file + 64);
    }
    this.#call("create", this.#tensors, file, 1);
    this.#instance = this.#view.getUint32(this.#tensors, true);
  }

  // From inputs by name to outputs by name. A tensor is { data, shape }, and a variable is a number.
  run(inputs) {
    this.inputs.forEach((port, number) => this.#write(number, port, inputs[port.name]));
    const first = this.#tensors + TENSOR_BYTES * this.inputs.length;
    this.#call("run", this.#instance, this.#tensors, first);
    return Object.fromEntries(this.outputs.map((port, at) => [port.name, this.#read(first + TENSOR_BYTES * at, port)]));
  }

  // A copy of each tensor that the function writes, by name.
  state() {
    return Object.fromEntries(this.states.map((port, number) => {
      this.#call("state", this.#instance, number, this.#tensors);
      return [port.name, this.#read(this.#tensors, port)];
    }));
  }

  reset() {
    this.#call("reset", this.#instance);
  }

  // A view ends when the memory grows, so none is kept.
  get #view() {
    return new DataView(this.#exports.memory.buffer);
  }

  #allocate(bytes) {
    const address = bytes < 2 ** 31 ? this.#exports.allocate(bytes) >>> 0 : 0;
    if (!address) throw Object.assign(new Error("cannot allocate " + bytes + " bytes."), { status: "OUT_OF_MEMORY" });
    return address;
  }

  #text(address) {
    const bytes = new Uint8Array(this.#view.buffer, address >>> 0);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  #call(name, ...values) {
    const status = this.#exports[EXPORT.prefix + "_" + name](...values, this.#error);
    if (status) throw Object.assign(new Error(this.#text(this.#error)), { status: EXPORT.statuses[status] });
  }

  #write(number, { name, dtype }, given) {
    const refuse = (fault) => Object.assign(new Error("input " + name + " " + fault), { status: "BAD_ARGUMENT" });
    const { data, shape } = Object(given) === given ? given : { data: [given], shape: [] };
    if (given === undefined || !data || !Array.isArray(shape)) throw refuse("must be given, as { data, shape }.");
    const length = lengthOf(dtype, shape), kind = ARRAYS[dtype];
    if (data.length !== length) throw refuse("has " + data.length + " numbers, but its shape needs " + length + ".");
    if (dtype.endsWith("float16") && !(data instanceof kind)) throw refuse("must be its bits, in a Uint16Array.");
    if (Array.isArray(data[0])) throw refuse("must have flat data.");
    const isFraction = (value) => typeof value === "number" && !Number.isInteger(value);
    if (dtype.includes("int") && data.some(isFraction)) throw refuse("must be whole numbers.");
    if (!(this.#blocks[number]?.length >= length)) {
      this.#blocks[number] = { address: this.#allocate(2 * length * kind.BYTES_PER_ELEMENT), length: 2 * length };
    }
    const { address } = this.#blocks[number], view = this.#view, at = this.#tensors + TENSOR_BYTES * number;
    const convert = { bool: (value) => (value ? 1 : 0), int64: BigInt, uint64: BigInt }[dtype];
    new kind(view.buffer, address, length).set(convert ? Array.from(data, convert) : data);
    shape.slice(0, EXPORT.mostAxes).forEach((size, axis) => view.setBigInt64(at + 8 * axis, BigInt(size), true));
    view.setInt32(at + RANK, shape.length, true);
    view.setInt32(at + DTYPE, EXPORT.dtypes.indexOf(dtype), true);
    view.setUint32(at + DATA, address, true);
  }

  #read(at, { dtype }) {
    const view = this.#view, length = view.getInt32(at + RANK, true);
    const shape = Array.from({ length }, (_, axis) => Number(view.getBigInt64(at + 8 * axis, true)));
    const data = new ARRAYS[dtype](view.buffer, view.getUint32(at + DATA, true), lengthOf(dtype, shape)).slice();
    return { data, shape };
  }
}

// A new instance, with its own state. The files are read from beside this one, unless their bytes are given.
export async function load({ wasm, weights } = {}) {
  const lacking = (cause) => Promise.reject(Object.assign(new Error(cause.message, { cause }), { status: "BAD_WEIGHTS" }));
  weights ??= EXPORT.weights && read(EXPORT.weights).catch(lacking);
  const [code, stored] = await Promise.all([wasm ?? read(EXPORT.wasm), weights]);
  const { instance } = await WebAssembly.instantiate(code);
  return new Model(instance.exports, stored);
}
