// The nodes in graph order. Only the rows in view exist, so length costs nothing.
import { fill, h, nameLabel } from "./dom.js";
import { rangeText, sign, typeLabel, typesDiffer } from "./format.js";

const ROW_HEIGHT = 40;

function bothTypes({ expected, actual, statistics }) {
  if (statistics) return [typeLabel(expected), `  ${rangeText(statistics)}`];
  if (typesDiffer({ expected, actual })) return [typeLabel(expected, actual), " ≠ ", typeLabel(actual, expected)];
  return [typeLabel(expected), expected && (actual ? " on both sides" : " expected")];
}

export function nodeList(session) {
  const rows = h(".rows");
  const pane = h(".list", { role: "listbox", "aria-label": "Nodes", onscroll: () => draw() }, rows);
  let drawn = new Map(); // step -> its row

  const row = (index, place) => {
    const step = session.steps[index];
    const outputs = step.outputs.map((output) => session.tensors[output]);
    const shown = outputs.find(typesDiffer) ?? outputs[0];
    const edits = step.edits.map((edit) => h("span.edit-number", { title: `Changed by edit ${edit + 1}` }, edit + 1));
    const properties = {
      role: "option",
      "data-verdict": step.verdict,
      style: `top:${place * ROW_HEIGHT}px;height:${ROW_HEIGHT}px`,
      onclick: () => session.select(index, "list"),
    };
    return h(
      ".row",
      properties,
      sign(step.verdict),
      h(".row-title", {}, h("b", {}, step.op), step.fallback && h("span.cpu", {}, "CPU"), nameLabel(step.node), edits),
      shown && h(".row-types", {}, bothTypes(shown)),
    );
  };

  const draw = () => {
    const first = Math.max(0, Math.floor(pane.scrollTop / ROW_HEIGHT) - 6);
    const indices = session.visible.slice(first, first + Math.ceil(pane.clientHeight / ROW_HEIGHT) + 13);
    const next = new Map(indices.map((index, i) => [index, drawn.get(index) ?? row(index, first + i)]));
    for (const [index, element] of drawn) if (!next.has(index)) element.remove();
    [...next].forEach(([index, element], i) => {
      if (!drawn.has(index)) rows.insertBefore(element, rows.children[i] ?? null);
      const selected = String(index === session.index);
      if (element.ariaSelected !== selected) element.ariaSelected = selected;
    });
    drawn = next;
  };

  const reveal = (source) => {
    rows.style.height = `${session.visible.length * ROW_HEIGHT}px`;
    const top = session.visible.indexOf(session.index) * ROW_HEIGHT;
    const offset = top - pane.scrollTop;
    const room = pane.clientHeight - ROW_HEIGHT;
    if (source !== "list" && top >= 0) {
      if (offset < -ROW_HEIGHT || offset > room + ROW_HEIGHT) pane.scrollTop = top - room / 2;
      else if (offset < ROW_HEIGHT) pane.scrollTop = top - ROW_HEIGHT;
      else if (offset > room - ROW_HEIGHT) pane.scrollTop = top - room + ROW_HEIGHT;
    }
    draw();
  };

  session.on("select", reveal);
  session.on("resize", reveal);
  session.on("filter", () => {
    drawn.clear();
    fill(rows, !session.visible.length && h("p.empty", {}, "No node fits the filter."));
    pane.scrollTop = 0;
    reveal();
  });
  return pane;
}
