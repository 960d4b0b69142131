// A repair: its edits in a list, and the current one with its nodes before and after. repairs.py makes the data.
import { labelledFact } from "./card.js";
import { fill, h } from "./dom.js";
import { sign } from "./format.js";

export function repairBoard(session) {
  const { repair } = session.report;
  const facts = repair.facts.map(([label, text]) => labelledFact(label, text));
  // A page has them in its summary.
  const footer = session.host.live && facts.length > 0 && h(".repair-facts", {}, facts);
  if (!session.edits.length) return footer;
  const card = h(".edit", { "aria-live": "polite" });
  const rows = session.edits.map((edit, place) =>
    h(
      ".edit-row",
      { role: "option", onclick: () => session.selectEdit(place) },
      h("span.edit-number", {}, place + 1),
      h("b", {}, edit.rule),
      h("span.faint", {}, edit.nodes.join(", ") || "the whole model"),
    ),
  );
  const list = h(".edit-list", { role: "listbox", "aria-label": "Edits" }, h("", {}, rows));
  let shown;
  session.on("select", () => {
    if (shown === session.edit) return;
    rows[shown]?.removeAttribute("aria-selected");
    shown = session.edit;
    rows[shown].setAttribute("aria-selected", "true");
    list.scrollTop = rows[shown].offsetTop - list.clientHeight / 2;
    fill(card, editCard(session, session.edits[shown]));
  });
  return [h(".board", {}, list, card), footer];
}

function editCard(session, edit) {
  const faults = edit.faults.slice(0, 3).map((place) => session.report.repair.faults[place]);
  const conditions = edit.conditions.length ? edit.conditions.join(" ") : "It assumes nothing of the inputs.";
  return [
    h("p.edit-title", {}, h("span.faint", {}, `Edit ${session.edit + 1} of ${session.edits.length}`), edit.description),
    h(
      ".edit-sides",
      {},
      editSide("Before", edit.before, edit.after),
      h("span.faint", {}, "→"),
      editSide("After", edit.after, edit.before),
    ),
    labelledFact("Rule", [
      h("code", {}, edit.rule),
      " ",
      h("span.condition", { "data-limits": edit.conditions.length > 0 }, conditions),
    ]),
    faults.map(({ title, message }) => labelledFact("Fault", [sign("diverged"), ` ${title}. `, faultMessage(message)])),
  ];
}

function faultMessage(message) {
  const isLong = message.length > 170;
  return h("span.faint", { title: isLong && message }, isLong ? `${message.slice(0, 160)}…` : message);
}

/** A line that the other side lacks is marked. */
function editSide(name, lines, others) {
  const kept = new Set(others.map((line) => line.join("")));
  const line = ([outputs, operator, rest]) =>
    h("code", { "data-changed": !kept.has(outputs + operator + rest) }, outputs, h("b", {}, operator), rest);
  return h(
    ".edit-side",
    { "data-side": name.toLowerCase() },
    h("h4", {}, name),
    h(".edit-lines", {}, lines.length ? lines.map(line) : h("span.faint", {}, "No nodes to show.")),
  );
}

/** What the selected node's details say of the repair. */
export function editFacts(session) {
  const link = (place) =>
    h("button.link", { onclick: () => session.selectEdit(place) }, `${place + 1}: ${session.edits[place].rule}`);
  const { edits, faults } = session.step;
  return [
    faults.map((fault) => labelledFact("Before", [sign("diverged"), ` ${fault.title}`])),
    edits.length > 0 && labelledFact("Edit", edits.map(link)),
  ];
}
