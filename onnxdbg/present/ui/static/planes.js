// One plane of a tensor, as a heat map or as a table of numbers.
import { cssValue, fromBase64, h } from "./dom.js";
import { exactNumber, number } from "./format.js";

const MAP_HEIGHT = { least: 28, most: 190, perRow: 22 };

/** Values from `mask` downwards get a colour of their own. */
export function decodeMap(plane, mask = -Infinity) {
  const decoded = (Type, text) => text && new Type(fromBase64(text).buffer);
  const values = decoded(Float64Array, plane.values) || [];
  const integers = decoded(plane.dtype === "int64" ? BigInt64Array : BigUint64Array, plane.integers);
  const text = (cell) => (integers ? String(integers[cell]) : exactNumber(values[cell], plane.dtype));
  return { ...plane, places: decoded(Uint32Array, plane.places), mask, values, text };
}

/** The largest magnitude that is neither a mask nor infinite. */
export function reachOf(maps) {
  const reach = (map) => map.values.reduce((m, v) => (v > map.mask && v < Infinity ? Math.max(m, Math.abs(v)) : m), 0);
  return Math.max(0, ...maps.map(reach));
}

/** Blue below zero and orange above. `events` hears hover(cell) and pick(cell). */
export function heatMap(map, reach, themed, events) {
  const [rows, columns] = map.cells;
  const [negative, zero, positive, nonfinite, huge] = ["negative", "zero", "positive", "nonfinite", "huge"].map(
    (name) =>
      cssValue(themed, name)
        .match(/\w\w/g)
        .map((pair) => parseInt(pair, 16)),
  );
  const image = new ImageData(columns, rows);
  map.values.forEach((value, cell) => {
    const special = !Number.isFinite(value) ? nonfinite : value <= map.mask ? huge : null;
    const end = special ?? (value < 0 ? negative : positive);
    const share = special ? 1 : reach && Math.sqrt(Math.abs(value) / reach);
    for (let c = 0; c < 3; c++) image.data[4 * cell + c] = zero[c] + (end[c] - zero[c]) * share;
    image.data[4 * cell + 3] = 255;
  });
  const height = Math.min(MAP_HEIGHT.most, Math.max(MAP_HEIGHT.least, rows * MAP_HEIGHT.perRow));
  const cellAt = (event) => {
    const box = canvas.getBoundingClientRect();
    const along = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / size) * count)));
    return (
      along(event.clientY - box.top, box.height, rows) * columns + along(event.clientX - box.left, box.width, columns)
    );
  };
  const canvas = h("canvas.map", {
    width: columns,
    height: rows,
    style: `height:${height}px`,
    onpointermove: (event) => events.hover(cellAt(event)),
    onpointerleave: () => events.hover(null),
    onclick: (event) => events.pick(cellAt(event)),
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return [canvas, h(".scale", {}, number(-reach || 0), h("span.ramp"), number(reach))];
}

/** The row and column, in the plane, of the element that a cell shows. */
export function elementOf(map, cell) {
  const place = map.places ? map.places[cell] : cell;
  return [Math.floor(place / map.size[1]), place % map.size[1]];
}

/** `rank` is how many of the plane's two axes the tensor really has. `other` is the other side's plane. */
export function numberTable(plane, rank, [focusRow, focusColumn], other) {
  const { cells, marks, top, left } = plane;
  const brief = (text) => (/^-?\d+\.\d{5,}(e.\d+)?$/.test(text) ? number(Number(text), 5) : text);
  const cell = (text, r, c) => {
    const focused = top + r === focusRow && left + c === focusColumn;
    // Two values that differ where it counts must not be rounded into one.
    const twin = other?.cells[r]?.[c];
    const confusable = twin !== undefined && twin !== text && brief(twin) === brief(text);
    const shown = confusable && (marks?.[r][c] || Number.isInteger(Number(text))) ? text : brief(text);
    return h("td", { title: text, "data-focus": focused }, marks?.[r][c] ? h("mark", {}, shown) : shown);
  };
  const head =
    rank > 0 &&
    h(
      "tr",
      {},
      rank > 1 && h("th"),
      cells[0].map((_, c) => h("th", {}, left + c)),
    );
  const rows = cells.map((row, r) =>
    h(
      "tr",
      {},
      rank > 1 && h("th", {}, top + r),
      row.map((text, c) => cell(text, r, c)),
    ),
  );
  return h(".scroller", {}, h("table.numbers", {}, head, rows));
}
