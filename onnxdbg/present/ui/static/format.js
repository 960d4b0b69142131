// Verdicts, types and numbers as the user reads them.
import { h } from "./dom.js";

// The gravest first. "edited" is no verdict, but is marked like one.
export const SIGNS = { diverged: "✕", inherited: "↳", unchecked: "?", tolerated: "≈", match: "✓", edited: "✎" };

export function sign(verdict) {
  return h(
    "span.sign",
    { "data-verdict": verdict, title: verdict, role: "img", "aria-label": verdict },
    SIGNS[verdict],
  );
}

export function stepLink(session, index, arrow) {
  const step = session.steps[index];
  const onclick = (event) => {
    event.stopPropagation();
    session.select(index);
  };
  return step && h("button.link", { title: `Go to ${step.node}`, onclick }, arrow, sign(step.verdict), step.op);
}

export function number(value, digits = 3) {
  if (typeof value !== "number") return value ?? "";
  if (value === 0 || !Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e7) return Number(value.toPrecision(digits)).toExponential().replace("e+", "e");
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** With as many digits as tell a value from its neighbours in `dtype`. */
export function exactNumber(value, dtype) {
  if (!Number.isFinite(value)) return number(value);
  if (dtype === "float64" || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value);
  const digits = [1, 2, 3, 4, 5, 6, 7, 8].find((n) => Math.fround(value.toPrecision(n)) === value) ?? 9;
  return String(Number(value.toPrecision(digits)));
}

export function rangeText({ min, max, nan, infinite, masked } = {}) {
  const span = [...new Set([number(min), number(max)])].join(" to ");
  const others = Object.entries({ NaN: nan, infinite, masked }).filter(([, amount]) => amount);
  return [span, ...others.map(([label, amount]) => `${amount.toLocaleString("en")} ${label}`)].filter(Boolean).join(", ");
}

export function counted(amount, noun) {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

/** `type` is [dtype, shape]. */
export function typeText(type) {
  if (!type?.[0]) return "";
  return type[1] && type[0] !== "none" ? `${type[0]}[${type[1]}]` : type[0];
}

export function typesDiffer(tensor) {
  return Boolean(tensor.expected && tensor.actual) && typeText(tensor.expected) !== typeText(tensor.actual);
}

/** A type, with its dtype and each dimension marked where `other` has something else. */
export function typeLabel(type, other) {
  if (!type?.[0]) return h("span.faint", {}, "not measured");
  const [dtype, shape] = type;
  const part = (text, differs) => (other && differs ? h("mark", {}, text) : text);
  if (!shape || dtype === "none") return h("span.type", {}, part(dtype, dtype !== other?.[0]));
  const sizes =
    shape.length === other?.[1]?.length
      ? ["[", shape.map((size, axis) => [axis ? "," : "", part(String(size), size !== other[1][axis])]), "]"]
      : part(`[${shape}]`, true);
  return h("span.type", {}, part(dtype, dtype !== other?.[0]), sizes);
}
