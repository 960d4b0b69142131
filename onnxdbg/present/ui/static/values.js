// The values of one tensor: expected, actual and their difference or, in a trace, its one side.
import { fill, h, latestOnly, nameLabel } from "./dom.js";
import { counted, number } from "./format.js";
import { decodeMap, elementOf, heatMap, numberTable, reachOf } from "./planes.js";
import { spreadOf } from "./spread.js";

const RUNS = {
  untouched: "from the untouched run",
  exposed: "from the run with every tensor exposed",
  isolated: "from the isolated run, on the reference's inputs",
};

const LARGEST_READ_AHEAD = 1 << 20; // elements

/** Asks for slices. It reads one step ahead, so that stepping need not wait for a distant kernel. */
function sliceSource(session) {
  let ahead = {};
  const small = (place) => session.tensors[place]?.expected?.[1]?.reduce((a, b) => a * b, 1) <= LARGEST_READ_AHEAD;
  return (request) => {
    const opening = Object.keys(request).length === 1;
    const ask = () => session.host.ask("slice", request);
    const answer = opening && ahead.tensor === request.tensor ? ahead.answer.then((view) => view ?? ask()) : ask();
    const next = session.steps[session.beside(session.visible, session.direction)];
    const tensor = next && session.chiefTensor(next);
    if (opening && tensor !== ahead.tensor && small(tensor) && small(request.tensor)) {
      // An error is reported only if the user does go there, and it comes again.
      ahead = { tensor, answer: session.host.ask("slice", { tensor }).catch(() => null) };
    }
    return answer;
  };
}

export function valuesPane(session) {
  const slice = sliceSource(session);
  const controls = h(".bar.wrap");
  const body = h(".values-body");
  const heading = h(".bar.wrap");
  const pane = h(".values", {}, heading, controls, body);
  let wanted = null; // the request that the pane should be showing
  let shown = null;
  let controlled = "";

  const fetchSlice = latestOnly(async () => {
    const request = wanted;
    let view = null;
    let absence = "This file does not hold this tensor's values.";
    try {
      view = request.tensor === undefined ? null : await slice(request);
    } catch (error) {
      absence = error.expected ? error.message : "The values could not be read; the reason is below.";
      if (!error.expected) session.emit("error", error);
    }
    if (request.tensor !== wanted.tensor) return;
    shown = { view, absence, tensor: request.tensor };
    draw();
    if (request === wanted) pane.setAttribute("aria-busy", "false");
  });
  const request = (next) => {
    wanted = next;
    pane.setAttribute("aria-busy", "true");
    fetchSlice();
  };
  const change = (changes) => {
    const { at, axes, numbers, item } = shown.view;
    if (shown.tensor === wanted.tensor) request({ at, axes, numbers, item, ...wanted, ...changes });
  };

  const draw = () => {
    const { view, absence } = shown;
    const tensor = session.tensors[shown.tensor];
    const empty = !view || !Object.keys(view.planes).length;
    fill(
      heading,
      tensor && [
        nameLabel(tensor.name),
        !empty && [h("span.finding-line", {}, comparison(view, tensor)), modeSwitch(view, change)],
      ],
    );
    // Sliders outlive a redraw, or a drag would end after one notch.
    const layout = empty ? "" : JSON.stringify([shown.tensor, view.shape, view.axes, view.numbers]);
    if (layout !== controlled) {
      if (controls.querySelector(":focus")) session.emit("focus");
      fill(controls, !empty && (session.host.live ? axisControls(view, change) : fixedSlice(view)));
    }
    controlled = layout;
    if (empty) {
      const nothing = tensor?.expected?.[0] === "none" || tensor?.expected?.[0] === "sequence";
      const why = !tensor
        ? "This node has no tensor to show."
        : nothing
          ? "It is empty."
          : view
            ? "Its values were not kept."
            : absence;
      return fill(body, h("p.empty", {}, why));
    }
    for (const slider of controls.querySelectorAll("input[data-axis]"))
      slider.show((wanted.at ?? view.at)[slider.dataset.axis]);
    const jump = session.host.live && ((at) => change({ at, numbers: true }));
    fill(body, panels(session, view, pane, change), spreadOf(view, jump));
  };

  session.on("tensor", (tensor) => request({ tensor }));
  session.on("theme", () => shown && draw());
  return pane;
}

function comparison(view, tensor) {
  const run = view.statistics.actual && RUNS[tensor.run] ? `; actual is ${RUNS[tensor.run]}` : "";
  if (view.size === undefined)
    return view.statistics.expected && view.statistics.actual ? `The shapes differ${run}` : "";
  const some = (amount) => (amount ? amount.toLocaleString("en") : "none");
  const outcome = `${some(view.unequal)} of ${counted(view.size, "element")} differ${view.unequal > 1 ? "" : "s"}`;
  const limit = number(view.threshold, 2);
  const beyond = view.marked < view.unequal ? `, ${some(view.marked)} by more than rounding (${limit})` : "";
  return `${view.paired ? "" : "The shapes differ; in flat order, "}${outcome}${beyond}${run}`;
}

function modeSwitch(view, change) {
  const button = (label, numbers) =>
    h("button", { "aria-pressed": String(view.numbers === numbers), onclick: () => change({ numbers }) }, label);
  return !view.text && h(".buttons.mode", {}, button("Heat map", false), button("Numbers", true));
}

function fixedSlice({ at, axes }) {
  return (
    at.length > axes.length &&
    h("span.faint", {}, `Slice [${at.map((i, axis) => (axes.includes(axis) ? ":" : i)).join(", ")}]`)
  );
}

function axisControls(view, change) {
  const { shape, axes } = view;
  const at = [...view.at];
  const slider = (label, size, start, axis, oninput) => {
    const readout = h("output");
    const input = h("input", { type: "range", min: 0, max: size - 1, "aria-label": label, "data-axis": axis });
    input.show = (value) => {
      input.value = value;
      readout.textContent = `${value} / ${size - 1}`;
      if (axis !== null) at[axis] = value;
    };
    input.addEventListener("input", () => (input.show(input.valueAsNumber), oninput(input.valueAsNumber)));
    input.show(start);
    return h("label.axis", {}, label, input, readout);
  };
  const tables = Object.values(view.planes).filter((plane) => view.numbers && plane.cells.length);
  const cropped = (axis) => {
    const byRow = axes.length > 1 && axis === axes[0];
    return tables.some(({ cells, size }) => (byRow ? cells.length < size[0] : cells[0].length < size[1]));
  };
  const chooser = (label, slot) => {
    const onchange = () => {
      const next = axes.map((axis) => (axis === Number(select.value) ? axes[slot] : axis));
      change({ axes: next.with(slot, Number(select.value)) });
    };
    const options = shape.map((size, axis) =>
      h("option", { value: axis, selected: axis === axes[slot] }, `axis ${axis} (${size})`),
    );
    const select = h("select", { "aria-label": label, onchange }, options);
    return h("label.axis", {}, label, select);
  };
  return [
    view.items > 1 &&
      slider("item", view.items, view.item, null, (item) => change({ item, at: undefined, axes: undefined })),
    shape.filter((size) => size > 1).length > 2 && [chooser("rows", 0), chooser("columns", 1)],
    shape.map(
      (size, axis) =>
        size > 1 &&
        (!axes.includes(axis) || cropped(axis)) &&
        slider(`axis ${axis}`, size, at[axis], axis, () => change({ at: [...at] })),
    ),
  ];
}

function panels(session, view, themed, change) {
  const titles = {
    expected: `Expected (${session.report.reference})`,
    actual: `Actual (${session.report.target})`,
    difference: "Actual − expected",
  };
  const sides = Object.keys(view.planes);
  const filled = (side) => view.planes[side].size[0] * view.planes[side].size[1] > 0;
  const panel = (side, content) =>
    h(
      ".panel",
      { "data-side": side },
      titles[side] && h("h4", {}, titles[side]),
      content || h("p.empty", {}, "No elements here."),
      statistics(view.statistics[side], view.masks[side]),
    );
  if (view.numbers) {
    const focus = (view.worst ?? view.extremes)?.length ? [0, 0, ...view.axes.map((axis) => view.at[axis])].slice(-2) : [];
    const other = (side) => (view.paired ? view.planes[sides.find((each) => each !== side)] : undefined);
    const numbers = (side) => filled(side) && numberTable(view.planes[side], view.axes.length, focus, other(side));
    return h(
      ".panels.tables",
      {},
      sides.map((side) => panel(side, numbers(side))),
    );
  }
  const maps = Object.fromEntries(
    sides.map((side) => [side, decodeMap(view.planes[side], view.masks[side])]),
  );
  const sampled = sides.some((side) => maps[side].places)
    ? `Each cell shows the ${view.paired ? "worst" : "largest"} element of its block. `
    : "";
  const hint = `${sampled}Point at a cell for its values${session.host.live ? "; click for the numbers around it" : ""}.`;
  const readout = h("p.hover", {}, hint);
  const indexOf = (side, cell) => {
    const element = elementOf(maps[side], cell).slice(2 - view.axes.length);
    return view.at.map((i, axis) => (view.axes.includes(axis) ? element[view.axes.indexOf(axis)] : i));
  };
  const events = (side) => ({
    hover: (cell) => {
      const values = () => (view.paired ? sides : [side]).map((s) => `${s} ${maps[s].text(cell)}`);
      fill(
        readout,
        cell === null ? hint : h("code", {}, `[${indexOf(side, cell).join(", ")}]  ${values().join("  ")}`),
      );
    },
    pick: (cell) => session.host.live && change({ at: indexOf(side, cell), numbers: true }),
  });
  const shared = reachOf([maps.expected, maps.actual, maps.value].filter(Boolean));
  // Never finer than the threshold, so that rounding looks as faint as it is.
  const reach = (side) =>
    side === "difference" ? Math.max(reachOf([maps[side]]), Number(view.threshold) || 0) : shared;
  return [
    h(
      ".panels",
      {},
      sides.map((side) => panel(side, filled(side) && heatMap(maps[side], reach(side), themed, events(side)))),
    ),
    readout,
  ];
}

function statistics(figures, mask) {
  if (!figures) return null;
  const range = ["min", "max", "mean"].filter((key) => key in figures).map((key) => `${key} ${number(figures[key])}`);
  const others = [
    ["nan", "NaN", "nonfinite"],
    ["infinite", "infinite", "nonfinite"],
    ["masked", `masked (${number(mask, 2)})`, "huge"],
  ];
  const counts = others.map(
    ([key, label, swatch]) =>
      figures[key] > 0 && h(`span.swatch.${swatch}`, {}, `${figures[key].toLocaleString("en")} ${label}`),
  );
  return h("p.statistics", {}, range.join(" · "), counts);
}
