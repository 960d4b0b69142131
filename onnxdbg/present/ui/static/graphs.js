// Netron in a sandboxed frame, for the model and for its rewrite. frame.js is the other end.
import { fill, fromBase64, h } from "./dom.js";
import { SIGNS, typeText, typesDiffer } from "./format.js";
import { STEPPING_KEYS, pressKey } from "./toolbar.js";

export function graphPanes(session, viewer, withProperties) {
  const [original, converted] = session.report.graphs;
  if (!original) return h("p.empty", {}, "This report holds no graph.");
  const pane = (title, graph, side) => graphPane(session, viewer, title, graph, { ...side, withProperties });
  if (session.edits.length)
    return [pane("Original", original, uneditedSide(session)), pane("Repaired", converted, repairedSide(session))];
  return [
    pane(converted ? "Original" : "", original, originalSide(session)),
    converted && pane("Converted", converted, convertedSide(session)),
  ];
}

function mark(step, edges, text) {
  return { verdict: step.verdict, sign: SIGNS[step.verdict], cpu: step.fallback, edges, text };
}

function originalSide(session) {
  const edge = (place) => {
    const tensor = session.tensors[place];
    const differs = typesDiffer(tensor);
    return {
      name: tensor.name,
      differs,
      label: typeText(tensor.expected) + (differs ? ` ≠ ${typeText(tensor.actual)}` : ""),
    };
  };
  const about = (step) =>
    [session.report.words[step.verdict], step.placement && ` on ${step.placement}`, step.reason && `: ${step.reason}`]
      .filter(Boolean)
      .join("");
  return {
    marks: new Map(session.steps.map((step) => [step.node, mark(step, step.outputs.map(edge), about(step))])),
    inputs: session.report.inputs.map(edge),
    counterparts: (step) => [step.node],
    stepOf: (name) => session.places.get(name),
  };
}

function convertedSide(session) {
  const counterparts = (step) => step.replacedBy ?? [step.node];
  const gravity = (index) => Object.keys(SIGNS).indexOf(session.steps[index].verdict);
  const sources = new Map();
  session.steps.forEach((step, index) => {
    for (const name of counterparts(step)) sources.set(name, [...(sources.get(name) ?? []), index]);
  });
  // A node that replaced several takes the gravest verdict; among equals, that of the last, whose output it makes.
  const chief = (indices) => indices.reduce((a, b) => (gravity(b) <= gravity(a) ? b : a));
  const marks = new Map();
  for (const [name, indices] of sources) {
    const step = session.steps[chief(indices)];
    const edges = step.outputs.map((p) => ({
      name: session.tensors[p].name,
      label: typeText(session.tensors[p].actual),
    }));
    marks.set(
      name,
      mark(step, edges, `${step.verdict}; stands for ${indices.map((i) => session.steps[i].node).join(", ")}`),
    );
  }
  return {
    marks,
    inputs: originalSide(session).inputs,
    counterparts,
    stepOf: (name) => (sources.has(name) ? chief(sources.get(name)) : undefined),
  };
}

/** Gives a node a sign and a text other than those of its verdict in the check, unless that found a fault there. */
function markAs(marks, name, verdict, text) {
  const own = marks.get(name);
  if (own?.verdict !== "diverged") marks.set(name, { edges: [], ...own, verdict, sign: SIGNS[verdict], text });
}

/** The edit on show, if the step is one of its nodes. */
function shownEdit(session, step) {
  return step.edits.includes(session.edit) ? session.edits[session.edit] : undefined;
}

function uneditedSide(session) {
  const side = originalSide(session);
  for (const { node, edits, faults } of session.steps) {
    if (faults.length) markAs(side.marks, node, "diverged", `Before the repair: ${faults[0].message}`);
    else if (edits.length) markAs(side.marks, node, "edited", session.edits[edits[0]].description);
  }
  return { ...side, counterparts: (step) => shownEdit(session, step)?.nodes ?? [step.node] };
}

function repairedSide(session) {
  const side = convertedSide(session);
  const { ops } = session.report.graphs[1];
  const writers = new Map(session.edits.toReversed().flatMap((edit) => edit.written.map((name) => [name, edit])));
  for (const [name, edit] of writers) markAs(side.marks, name, "edited", edit.description);
  const own = (step) => (Object.hasOwn(ops, step.node) ? [step.node] : side.counterparts(step));
  return {
    ...side,
    counterparts: (step) => shownEdit(session, step)?.written ?? own(step),
    stepOf: (name) => session.places.get(name) ?? session.places.get(writers.get(name)?.nodes[0]) ?? side.stepOf(name),
  };
}

function graphPane(session, viewer, title, graph, side) {
  const nonce = crypto.getRandomValues(new Uint32Array(4)).join("");
  const policy = `default-src 'none'; script-src 'nonce-${nonce}' blob:; worker-src blob:; style-src 'unsafe-inline'; img-src data:`;
  const srcdoc = `<!DOCTYPE html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="${policy}">
    <script type="module" nonce="${nonce}">${viewer.script}<\/script>`;
  const frame = h("iframe", { sandbox: "allow-scripts", title: `${title} graph in Netron`.trim(), srcdoc });
  const status = h(".graph-status", {}, "Drawing…");
  const pane = h(".graph", { "aria-busy": "true" }, frame, title && h(".graph-title", {}, title), status);
  const post = (message) => frame.contentWindow?.postMessage(message, "*");
  // Netron draws a Constant inside the node that uses it, so name those nodes too.
  const selection = () => ({
    names: side.counterparts(session.step),
    nearby: [
      ...session.consumers().flatMap((index) => side.counterparts(session.steps[index])),
      ...(shownEdit(session, session.step)?.readers ?? []),
    ],
  });
  const windowButton = (label, whole) =>
    h("button", { onclick: () => (session.emit("focus"), post({ type: "whole", whole })) }, label);

  const handlers = {
    // Moving a cell reloads its frames, so this can come more than once.
    ready: () => {
      const { marks, inputs, withProperties } = side;
      const model = { model: fromBase64(graph.model), operators: JSON.stringify(graph.operators), marks, inputs };
      post({
        type: "open",
        files: viewer.files,
        style: viewer.style,
        dark: session.dark,
        keys: STEPPING_KEYS,
        inNotebook: session.host.live,
        withProperties,
        selection: selection(),
        ...model,
      });
    },
    drawing: () => {
      pane.setAttribute("aria-busy", "true");
      fill(status, "Drawing…");
    },
    drawn: ({ shown, total, croppable }) => {
      pane.setAttribute("aria-busy", "false");
      if (shown < total)
        fill(status, `${shown} of ${total.toLocaleString("en")} nodes`, windowButton("Show all", true));
      else fill(status, croppable && windowButton("Show nearby only", false));
    },
    panel: ({ open }) => pane.toggleAttribute("data-panel", open),
    click: ({ name }) => session.select(side.stepOf(name), pane),
    key: ({ key }) => pressKey(session, key),
    shortcut: ({ press }) => session.emit("key", press),
    error: ({ message }) => {
      fill(status, "The graph could not be drawn.");
      session.emit("error", new Error(`Netron: ${message}`));
    },
  };
  const listen = (event) => event.source === frame.contentWindow && handlers[event.data.type]?.(event.data);
  addEventListener("message", listen);
  session.on("close", () => removeEventListener("message", listen));
  session.on("select", (source) => post({ type: "select", selection: selection(), still: source === pane }));
  session.on("theme", () => post({ type: "theme", dark: session.dark }));
  return pane;
}
