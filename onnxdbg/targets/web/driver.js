// Runs models for browser.py, which serves them and their inputs, and takes the outputs.

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};
// A model of one Relu, as a ModelProto.
const RELU = "CAg6NQoOCgF4EgF5IgRSZWx1OgASAWdaDwoBeBIKCggIARIECgIIAWIPCgF5EgoKCAgBEgQKAggBQgQKABAN";

const sessions = new Map();
let ort;
let log = [];

// onnxruntime tells only its verbose log where nodes run, and that is too long to send to Python.
for (const level of ["debug", "info", "log", "warn", "error"]) {
  console[level] = (...parts) => {
    const line = parts.join(" ");
    if (line.includes("VerifyEachNodeIsAssignedToAnEp")) log.push(line);
  };
}

function tensorOf({ type, dims, texts }, buffer) {
  if (type !== "string" && !(type in ARRAYS)) throw new Error(`${type} is not supported as an input`);
  return new ort.Tensor(type, texts ?? new ARRAYS[type](buffer), dims);
}

const download = async (name) => (await fetch(name)).arrayBuffer();

const calls = {
  async start(bundle, provider) {
    ort = await import(`./dist/${bundle}`);
    const adapter = provider === "webgpu" ? await navigator.gpu?.requestAdapter() : undefined;
    if (provider === "webgpu" && !adapter) throw new Error("the browser offers no WebGPU adapter");
    // This session stays open, since the next one is slow to start once the last has been released.
    const model = Uint8Array.from(atob(RELU), (letter) => letter.charCodeAt(0));
    sessions.set("first", await ort.InferenceSession.create(model, { executionProviders: [provider] }));
    const { fullVersionList } = await navigator.userAgentData.getHighEntropyValues(["fullVersionList"]);
    return {
      version: ort.env.versions.web,
      chromium: fullVersionList.find(({ brand }) => brand === "Chromium")?.version ?? "",
      adapter: adapter ? `${adapter.info.vendor} ${adapter.info.architecture}` : "",
    };
  },

  async open(number, options, unused) {
    for (const old of unused) {
      await sessions.get(old).release();
      sessions.delete(old);
    }
    log = [];
    sessions.set(number, await ort.InferenceSession.create(new Uint8Array(await download("model")), options));
    return log;
  },

  async run(number, specs) {
    const data = await download("feeds");
    const feeds = Object.create(null);
    let start = 0;
    for (const spec of specs) {
      const end = start + (spec.bytes ?? 0);
      feeds[spec.name] = tensorOf(spec, data.slice(start, end));
      start = end;
    }
    const began = performance.now();
    const outputs = Object.entries(await sessions.get(number).run(feeds));
    const seconds = (performance.now() - began) / 1000;
    const numeric = outputs.filter(([, tensor]) => tensor.type !== "string");
    const body = await new Blob(numeric.map(([, tensor]) => tensor.data)).arrayBuffer();
    await fetch("outputs", { method: "POST", body });
    const describe = ([name, { type, dims, data }]) =>
      type === "string" ? { name, type, dims, texts: data } : { name, type, dims, bytes: data.byteLength };
    return [outputs.map(describe), seconds];
  },
};

export async function answer(name, parameters) {
  try {
    return { value: await calls[name](...parameters) };
  } catch (error) {
    // A C++ exception that nothing caught arrives as its address.
    const text = typeof error === "number" ? "onnxruntime threw an exception without a message" : error?.message;
    return { error: text ?? String(error), trapped: error instanceof WebAssembly.RuntimeError };
  }
}
