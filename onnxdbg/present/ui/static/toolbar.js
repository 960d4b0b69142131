// Stepping, search and filters, by button and by key.
import { h } from "./dom.js";
import { SIGNS, sign } from "./format.js";
import { isForNotebook } from "./keys.js";

const KEYS = [
  [["ArrowDown", "ArrowRight", "j"], "↓ j", "next", (s) => s.move(1)],
  [["ArrowUp", "ArrowLeft", "k"], "↑ k", "previous", (s) => s.move(-1)],
  [["n"], "n", "next divergence", (s) => s.jump(1)],
  [["p"], "p", "previous divergence", (s) => s.jump(-1)],
  [["i"], "i", "producer", (s) => s.select(s.producer())],
  [["o"], "o", "consumer", (s) => s.select(s.consumers()[0])],
  [["Home"], "Home", "first", (s) => s.select(s.visible[0])],
  [["End"], "End", "last", (s) => s.select(s.visible.at(-1))],
  [["/"], "/", "search", (s) => s.emit("search")],
];
export const STEPPING_KEYS = KEYS.flatMap(([keys]) => keys);

/** Whether the key meant something. */
export function pressKey(session, key) {
  const entry = KEYS.find(([keys]) => keys.includes(key));
  entry?.[3](session);
  return Boolean(entry);
}

export function keyLegend(session) {
  return h(
    ".keys",
    {},
    KEYS.map(([, label, meaning]) => h("span", {}, h("kbd", {}, label), ` ${session.edits.length ? meaning.replace("divergence", "edit") : worded(session, meaning)}`)),
  );
}

function worded(session, text) {
  return session.report.traced ? text.replace("divergence", "fault") : text;
}

export function toolbar(session) {
  return h(".toolbar", {}, stepper(session), filters(session));
}

function stepper(session) {
  const edited = session.edits.length > 0;
  const toFaults = !edited || session.stops.length > 0;
  const editAt = (offset) => () => (session.edits[session.edit + offset] ? session.edit + offset : undefined);
  const moves = [
    edited && ["Previous edit", "p", ["«", sign("edited")], editAt(-1), "selectEdit"],
    toFaults && ["Previous divergence", !edited && "p", ["«", sign("diverged")], () => session.beside(session.stops, -1)],
    ["Previous node", "↑", "‹ Previous", () => session.beside(session.visible, -1)],
    ["Next node", "↓", "Next ›", () => session.beside(session.visible, 1)],
    toFaults && ["Next divergence", !edited && "n", [sign("diverged"), "»"], () => session.beside(session.stops, 1)],
    edited && ["Next edit", "n", [sign("edited"), "»"], editAt(1), "selectEdit"],
  ].filter(Boolean);
  const buttons = moves.map(([name, key, face, goal, go = "select"]) => {
    const label = worded(session, name);
    const title = key ? `${label} (${key})` : label;
    return h("button", { "aria-label": label, title, onclick: () => session[go](goal()) }, face);
  });
  const oninput = () => session.select(session.visible[slider.valueAsNumber]);
  const slider = h("input.slider", { type: "range", min: 0, "aria-label": "Step", oninput });
  const position = h("span.position");
  const update = () => {
    const { visible, steps, index } = session;
    const place = visible.indexOf(index);
    // Not `disabled`: a button that loses the focus would hand the next key press to the notebook.
    moves.forEach((move, i) => buttons[i].setAttribute("aria-disabled", move[3]() === undefined));
    slider.max = Math.max(0, visible.length - 1);
    slider.value = visible.filter((i) => i < index).length;
    const filtered = visible.length < steps.length ? ` of ${steps.length}` : "";
    position.textContent = `${place < 0 ? "–" : place + 1} / ${visible.length}${filtered}`;
  };
  session.on("select", update);
  session.on("filter", update);
  return h(".bar", {}, h(".buttons", {}, buttons), slider, position);
}

function filters(session) {
  const tally = (key) => session.steps.reduce((n, step) => n.set(step[key], (n.get(step[key]) ?? 0) + 1), new Map());
  const chip = (name, face, amount) => {
    const onclick = () => {
      const { verdicts } = session.filter;
      if (!verdicts.delete(name)) verdicts.add(name);
      button.setAttribute("aria-pressed", verdicts.has(name));
      session.setFilter({});
    };
    const properties = { "aria-pressed": "false", "data-filter": name, title: "Show only these", onclick };
    const button = h("button.chip", properties, face, h("b", {}, amount?.toLocaleString("en")));
    return amount ? button : null;
  };
  const verdicts = tally("verdict");
  verdicts.set("edited", session.steps.filter((step) => step.edits.length).length);
  const chips = Object.keys(SIGNS).map((verdict) =>
    chip(verdict, [sign(verdict), session.report.words[verdict] ?? verdict], verdicts.get(verdict)),
  );
  chips.push(chip("cpu", [h("span.cpu", {}, "CPU"), "fallback"], tally("fallback").get(true)));

  const operators = h(
    "select",
    { "aria-label": "Operator", onchange: () => session.setFilter({ op: operators.value }) },
    h("option", { value: "" }, "All operators"),
    [...tally("op")].sort().map(([op, amount]) => h("option", { value: op }, `${op} (${amount})`)),
  );
  const search = h("input.search", {
    type: "search",
    placeholder: "Search nodes, tensors",
    "aria-label": "Search",
    oninput: () => session.setFilter({ text: search.value }),
    onkeydown: (event) => {
      if (event.key === "Enter" && !isForNotebook(event))
        session.select(session.beside(session.visible, 1) ?? session.visible[0]);
      if (event.key !== "Escape") return;
      event.preventDefault();
      event.stopPropagation();
      session.setFilter({ text: (search.value = "") });
      session.emit("focus");
    },
  });
  session.on("search", () => search.focus());
  return h(".bar.wrap", {}, chips, h(".finders", {}, operators, search));
}
