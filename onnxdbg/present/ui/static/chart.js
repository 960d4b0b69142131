// Accumulated and own error along the graph or, in a trace, the size of the values. The scale is logarithmic.
import { cssValue, h } from "./dom.js";
import { number } from "./format.js";

const CHART = { height: 100, left: 46, right: 12, top: 18, bottom: 8, zeroGap: 12, infinityGap: 20, decades: 12 };

const FLOAT16_MAX = 65504;

/** For each step, the largest that `measure` gives for any of its outputs. */
function largestOfEach({ steps, tensors }, measure) {
  return steps.map((step) => {
    const sizes = step.outputs.map((place) => measure(tensors[place])).filter((size) => size !== undefined);
    return sizes.length ? Math.max(...sizes.map((size) => (typeof size === "number" ? size : Infinity))) : undefined;
  });
}

function errorSeries(session) {
  const [line, dots] = ["error", "own"].map((key) => largestOfEach(session, (tensor) => tensor[key]));
  const figures = (i) => Object.entries({ own: dots[i], accumulated: line[i] });
  return { line, dots, figures, label: "Error along the graph", keys: ["accumulated error", "own error"] };
}

function magnitudeSeries(session) {
  // Of floats only: a conversion to float16 leaves integers alone.
  const line = largestOfEach(session, ({ expected, statistics }) =>
    expected?.[0].includes("float") && statistics?.max !== undefined ? Math.max(-statistics.min, statistics.max) : undefined,
  );
  const dots = line.map((size) => (size > FLOAT16_MAX ? size : undefined));
  const figures = (i) => [["largest magnitude", line[i]]];
  const keys = ["largest magnitude", "too large for float16"];
  return { line, dots, figures, label: "Magnitudes along the graph", keys, limit: FLOAT16_MAX };
}

export function errorChart(session) {
  const { steps } = session;
  const { line, dots, figures, label, keys, limit } = (session.report.traced ? magnitudeSeries : errorSeries)(session);
  const powers = [...line, ...dots, limit].filter((e) => e > 0 && e < Infinity).map(Math.log10);
  const highest = powers.length ? Math.ceil(powers.reduce((a, b) => Math.max(a, b))) : 0;
  const high = limit ? Math.min(highest, 10) : highest; // one huge value must not flatten what lies near the limit
  const lowest = powers.length ? Math.floor(powers.reduce((a, b) => Math.min(a, b))) : -8;
  const low = Math.max(Math.min(lowest, high - 2), limit ? -4 : high - CHART.decades);

  const canvas = h("canvas", { role: "img", "aria-label": label });
  const cursor = h(".cursor");
  const readout = h("span.readout");
  const legend = h(
    ".legend",
    {},
    h("span.line-key", {}, keys[0]),
    limit && h("span.limit-key", {}, "float16's limit"),
    (!limit || dots.some(Boolean)) && h("span.dot-key", {}, keys[1]),
    readout,
  );
  const plot = h(".plot", {}, canvas, cursor);
  let width = 0; // kept, since asking the page for it would force a layout at every step
  const span = () => width - CHART.left - CHART.right;
  const x = (index) => CHART.left + ((index + 0.5) / steps.length) * span();
  const floor = CHART.height - CHART.bottom;
  // Infinity gets a line of its own, above the scale.
  const infinite = [...line, ...dots].includes(Infinity);
  const ceiling = CHART.top + (infinite ? CHART.infinityGap : 0);
  const y = (error) => {
    if (error === Infinity) return CHART.top;
    const share = Math.min(1, Math.max(0, (Math.log10(error) - low) / (high - low)));
    return error ? floor - CHART.zeroGap - share * (floor - CHART.zeroGap - ceiling) : floor;
  };

  const draw = () => {
    if (!width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: CHART.height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    const ink = (name) => (pen.fillStyle = pen.strokeStyle = cssValue(plot, name));
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "10px sans-serif", textAlign: "right", textBaseline: "middle" });
    for (const power of [high, Math.round((high + low) / 2), low, -Infinity, ...(infinite ? [Infinity] : [])]) {
      ink("line");
      pen.fillRect(CHART.left, Math.round(y(10 ** power)), span(), 1);
      ink("faint");
      pen.fillText(power && Number.isFinite(power) ? `1e${power}` : number(10 ** power), CHART.left - 6, y(10 ** power));
    }
    ink("diverged");
    for (let dash = 0; limit && dash < span(); dash += 8) pen.fillRect(CHART.left + dash, Math.round(y(limit)), 4, 1);
    ink("accent");
    pen.beginPath();
    // Among many nodes, the exact ones (shapes, constants) would pull the line to the floor at every other step.
    const sparse = steps.length <= 60;
    line.forEach((error, i) => (error || (sparse && error === 0)) && pen.lineTo(x(i), y(error)));
    Object.assign(pen, { lineWidth: 1.5, lineJoin: "round" }).stroke();
    ink("own");
    const radius = sparse ? 2.5 : 1.4;
    pen.beginPath();
    dots.forEach((error, i) => {
      if (!error && !(sparse && error === 0)) return;
      pen.moveTo(x(i) + radius, y(error));
      pen.arc(x(i), y(error), radius, 0, 2 * Math.PI);
    });
    pen.fill();
    ink("diverged");
    Object.assign(pen, { font: "bold 11px sans-serif", textAlign: "center" });
    steps.forEach((step, i) => step.verdict === "diverged" && pen.fillText("✕", x(i), 8));
    moveCursor();
  };

  /** Where many nodes share a pixel, the one that matters most. */
  const under = (event) => {
    const place = (event.clientX - plot.getBoundingClientRect().left - CHART.left) / span();
    const middle = Math.min(steps.length - 1, Math.max(0, Math.floor(place * steps.length)));
    const reach = Math.floor((3 * steps.length) / span());
    const weight = (i) => (steps[i].verdict === "diverged" ? Infinity : dots[i] || line[i] || 0);
    let best = middle;
    for (let i = Math.max(0, middle - reach); i <= Math.min(steps.length - 1, middle + reach); i++) {
      if (weight(i) > weight(best)) best = i;
    }
    return best;
  };
  const describe = (i) => {
    const known = figures(i).filter(([, size]) => size !== undefined);
    readout.textContent = [steps[i].op, ...known.map(([name, size]) => `${name} ${number(size)}`)].join(" · ");
  };
  const moveCursor = () => {
    cursor.style.left = `${x(session.index)}px`;
    describe(session.index);
  };
  plot.addEventListener("click", (event) => session.select(under(event)));
  plot.addEventListener("pointermove", (event) => describe(under(event)));
  plot.addEventListener("pointerleave", moveCursor);
  session.on("select", moveCursor);
  // Not measured when drawing: JupyterLab hides the page while it changes the theme.
  const sizes = new ResizeObserver(([{ contentRect }]) => {
    width = contentRect.width || width;
    draw();
  });
  sizes.observe(plot);
  session.on("close", () => sizes.disconnect());
  session.on("theme", draw);
  return h(".chart", {}, legend, plot);
}
