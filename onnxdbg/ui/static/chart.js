// Accumulated and own error along the graph, on a log scale.
import { cssValue, h } from "./dom.js";
import { number } from "./format.js";

const CHART = { height: 100, left: 46, right: 12, top: 18, bottom: 8, zeroGap: 12, decades: 12 };

export function errorChart(session) {
  const { steps, tensors } = session;
  const largest = (step, key) => {
    const errors = step.outputs.map((place) => tensors[place][key]).filter((error) => error !== undefined);
    return errors.length ? Math.max(...errors.map((e) => (typeof e === "number" ? e : Infinity))) : undefined;
  };
  const accumulated = steps.map((step) => largest(step, "error"));
  const own = steps.map((step) => largest(step, "own"));
  const powers = [...accumulated, ...own].filter((e) => e > 0 && e < Infinity).map(Math.log10);
  const high = powers.length ? Math.ceil(powers.reduce((a, b) => Math.max(a, b))) : 0;
  const lowest = powers.length ? Math.floor(powers.reduce((a, b) => Math.min(a, b))) : -8;
  const low = Math.max(Math.min(lowest, high - 2), high - CHART.decades);

  const canvas = h("canvas", { role: "img", "aria-label": "Error along the graph" });
  const cursor = h(".cursor");
  const readout = h("span.readout");
  const legend = h(
    ".legend",
    {},
    h("span.line-key", {}, "accumulated error"),
    h("span.dot-key", {}, "own error"),
    readout,
  );
  const plot = h(".plot", {}, canvas, cursor);
  let width = 0; // kept, since asking the page for it would force a layout at every step
  const span = () => width - CHART.left - CHART.right;
  const x = (index) => CHART.left + ((index + 0.5) / steps.length) * span();
  const floor = CHART.height - CHART.bottom;
  const y = (error) => {
    const share = Math.min(1, Math.max(0, (Math.log10(error) - low) / (high - low)));
    return error ? floor - CHART.zeroGap - share * (floor - CHART.zeroGap - CHART.top) : floor;
  };

  const draw = () => {
    width = plot.clientWidth;
    Object.assign(canvas, { width: width * devicePixelRatio, height: CHART.height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    const ink = (name) => (pen.fillStyle = pen.strokeStyle = cssValue(plot, name));
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "10px sans-serif", textAlign: "right", textBaseline: "middle" });
    for (const power of [high, Math.round((high + low) / 2), low, -Infinity]) {
      ink("line");
      pen.fillRect(CHART.left, Math.round(y(10 ** power)), span(), 1);
      ink("faint");
      pen.fillText(power === -Infinity ? "0" : power ? `1e${power}` : "1", CHART.left - 6, y(10 ** power));
    }
    ink("accent");
    pen.beginPath();
    // Among many nodes, the exact ones (shapes, constants) would pull the line to the floor at every other step.
    const sparse = steps.length <= 60;
    accumulated.forEach((error, i) => (error || (sparse && error === 0)) && pen.lineTo(x(i), y(error)));
    Object.assign(pen, { lineWidth: 1.5, lineJoin: "round" }).stroke();
    ink("own");
    const radius = sparse ? 2.5 : 1.4;
    pen.beginPath();
    own.forEach((error, i) => {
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
    const weight = (i) => (steps[i].verdict === "diverged" ? Infinity : own[i] || accumulated[i] || 0);
    let best = middle;
    for (let i = Math.max(0, middle - reach); i <= Math.min(steps.length - 1, middle + reach); i++) {
      if (weight(i) > weight(best)) best = i;
    }
    return best;
  };
  const describe = (i) => {
    const figures = [
      ["own", own[i]],
      ["accumulated", accumulated[i]],
    ].filter(([, error]) => error !== undefined);
    readout.textContent = [steps[i].op, ...figures.map(([name, error]) => `${name} ${number(error)}`)].join(" · ");
  };
  const moveCursor = () => {
    cursor.style.left = `${x(session.index)}px`;
    describe(session.index);
  };
  plot.addEventListener("click", (event) => session.select(under(event)));
  plot.addEventListener("pointermove", (event) => describe(under(event)));
  plot.addEventListener("pointerleave", moveCursor);
  session.on("select", moveCursor);
  session.on("resize", draw);
  session.on("theme", draw);
  return h(".chart", {}, legend, plot);
}
