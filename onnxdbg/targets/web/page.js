// The script of a reproducer's page.

// By TensorProto.DataType.
const TYPES = {
  1: ["float32", Float32Array],
  2: ["uint8", Uint8Array],
  3: ["int8", Int8Array],
  4: ["uint16", Uint16Array],
  5: ["int16", Int16Array],
  6: ["int32", Int32Array],
  7: ["int64", BigInt64Array],
  8: ["string"],
  9: ["bool", Uint8Array],
  10: ["float16", globalThis.Float16Array],
  11: ["float64", Float64Array],
  12: ["uint32", Uint32Array],
  13: ["uint64", BigUint64Array],
};
const FIELDS = { dims: 1, dataType: 2, stringData: 6, name: 8, rawData: 9 };

const result = document.getElementById("result");
const say = (line) => result.append(`${line}\n`);

// The values of each field of a message that has only numbers and bytes.
function parseProtobuf(bytes) {
  const fields = {};
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = bytes[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  while (at < bytes.length) {
    const key = varint();
    let value = varint();
    if ((key & 7) === 2) {
      at += value;
      value = bytes.slice(at - value, at);
    }
    fields[key >> 3] ??= [];
    fields[key >> 3].push(value);
  }
  return (name) => fields[FIELDS[name]] ?? [];
}

async function readTensor(ort, file) {
  const response = await fetch(`test_data_set_0/${file}.pb`);
  const field = parseProtobuf(new Uint8Array(await response.arrayBuffer()));
  const text = (bytes) => new TextDecoder().decode(bytes);
  const [type, Elements] = TYPES[field("dataType")[0]] ?? [];
  if (!type) throw new Error(`This page cannot read the type of ${file}.pb.`);
  const data = type === "string" ? field("stringData").map(text) : new Elements(field("rawData")[0]?.buffer);
  return [text(field("name")[0]), new ort.Tensor(type, data, field("dims"))];
}

function describe({ type, dims, data }) {
  const shown = Array.from(data.slice(0, 8), (value) => (type.startsWith("float") ? value.toPrecision(6) : value));
  return `${type}[${dims}]: ${shown.join(", ")}${data.length > 8 ? ", ..." : ""}`;
}

function difference(expected, actual) {
  if (expected.type !== actual.type) return "the types differ";
  if (`${expected.dims}` !== `${actual.dims}`) return "the shapes differ";
  let largest = 0;
  let place = -1;
  expected.data.forEach((value, at) => {
    const other = actual.data[at];
    const gap = value === other || Object.is(value, other) ? 0 : Math.abs(Number(value - other)) || Infinity;
    if (gap > largest) [largest, place] = [gap, at];
  });
  if (place < 0) return "none";
  return `${largest.toPrecision(3)} at element ${place}: expected ${expected.data[place]}, got ${actual.data[place]}`;
}

try {
  const { bundle, options } = JSON.parse(document.getElementById("settings").textContent);
  const ort = await import(`./node_modules/onnxruntime-web/dist/${bundle}`);
  say(`onnxruntime-web ${ort.env.versions.web}, ${bundle}, ${JSON.stringify(options)}`);
  const session = await ort.InferenceSession.create("model.onnx", options);
  const read = (role, names) => Promise.all(names.map((_, at) => readTensor(ort, `${role}_${at}`)));
  const outputs = await session.run(Object.fromEntries(await read("input", session.inputNames)));
  for (const [name, expected] of await read("output", session.outputNames)) {
    say(`\nOutput ${name}\n  expected  ${describe(expected)}\n  actual    ${describe(outputs[name])}`);
    say(`  largest difference: ${difference(expected, outputs[name])}`);
  }
} catch (error) {
  say(`\nFailed: ${error?.message ?? error}`);
}
say("\nDone.");
