// Under the planes: a histogram of a whole tensor's errors or values, and the elements to look at first.
import { cells, h, table } from "./dom.js";
import { counted, number } from "./format.js";

/** `jump` shows the numbers around an index, where there is a kernel to ask. */
export function spreadOf(view, jump) {
  if (view.worst?.length) {
    const rows = view.worst.map(({ index, expected, actual, error }) => [index, expected, actual, error]);
    const graded = !view.text && !view.boolean;
    const heads = ["Worst elements", "Expected", "Actual", "Error"];
    return h(".spread", {}, graded && errorHistogram(view), elementTable(heads, rows, jump));
  }
  if (!view.extremes?.length || view.shape.reduce((a, b) => a * b, 1) < 2) return null;
  const rows = view.extremes.map(({ index, value }) => [index, value]);
  return h(
    ".spread",
    {},
    view.spread.length > 0 && valueHistogram(view.spread),
    elementTable(["Extremes", "Value"], rows, jump),
  );
}

function errorHistogram({ histogram: { equal, infinite, bars }, threshold }) {
  const columns = [
    ["equal", equal, false],
    ...bars.map(([from, to, amount]) => [`${number(from, 2)} to ${number(to, 2)}`, amount, to > Number(threshold)]),
    ...(infinite ? [["NaN or infinite on one side", infinite, true]] : []),
  ];
  const middle = bars.length > 1 && number(bars[bars.length >> 1][0], 1);
  const end = infinite ? "not finite" : number(bars.at(-1)[1], 2);
  return barChart("errors", ["Size of the errors ", h("span.faint", {}, "log scales")], columns, ["0", middle, end]);
}

function valueHistogram(bars) {
  const columns = bars.map(([from, to, amount]) => [`${number(from)} to ${number(to)}`, amount, false]);
  const ends = [bars[0][0], bars.length % 2 ? null : bars[bars.length / 2][0], bars.at(-1)[1]];
  const title = ["Values ", h("span.faint", {}, "counts on a log scale")];
  return barChart(
    "values",
    title,
    columns,
    ends.map((end) => number(end)),
  );
}

/** Each column is [label, count, whether it stands out]. */
function barChart(subject, title, columns, ends) {
  // Counts are on a log scale: one bad element in a million must still show.
  const tallest = Math.log1p(Math.max(...columns.map(([, amount]) => amount)));
  const column = ([label, amount, over]) =>
    h(
      ".column",
      { title: `${label}: ${counted(amount, "element")}`, "data-over": over },
      h("", { style: `height:${(100 * Math.log1p(amount)) / tallest}%` }),
    );
  const labels = ends.map((end) => end && h("span", {}, end));
  return h(
    ".histogram",
    { "data-of": subject },
    h("h4", {}, title),
    h(".columns", {}, columns.map(column)),
    h(".ends", {}, labels),
  );
}

function elementTable(heads, rows, jump) {
  const row = ([index, ...values]) => {
    const label = `[${index.join(", ")}]`;
    const link = jump && h("button.link", { title: "Show the numbers around it", onclick: () => jump(index) }, label);
    return h("tr", {}, cells(link || label, ...values));
  };
  return h(".scroller", {}, table("worst", heads, rows.map(row)));
}
