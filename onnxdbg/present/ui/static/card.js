// A finding's card: what is wrong and why, and the buttons that prove it and cure it.
import { fill, h } from "./dom.js";
import { counted, sign, stepLink } from "./format.js";

const REPAIR_OUTCOMES = {
  repaired: "Repaired.",
  partial: "Partly repaired.",
  failed: "No repair was found.",
  unneeded: "Nothing needs repair: the fault did not show again.",
};

export function findingCard(session, finding) {
  const members = finding.nodes.map((node) => session.places.get(node));
  const kind = `${finding.kind}${finding.sample ? `, sample ${finding.sample}` : ""}: `;
  const { live } = session.host;
  // Kept, so that what was typed or is under way survives a step away and back.
  if (live && finding.folder) finding.form ??= reproducerForm(session, finding);
  return h(
    ".finding",
    {},
    h("p.reason", {}, h("b", {}, kind), unbrokenNumbers(finding.message)),
    finding.cause && labelledFact("Cause", finding.cause),
    finding.source && labelledFact("Source", h("code", {}, finding.source)),
    members.length > 1 &&
      h(
        ".bar.wrap",
        {},
        h("span.faint", {}, "Needs all of"),
        members.map((index) => stepLink(session, index)),
      ),
    finding.form,
    repairOffer(session),
  );
}

/** A browser would break a line inside 1e-05. */
function unbrokenNumbers(text) {
  return text.split(/(\d[\d.]*e-\d+)/).map((part, place) => (place % 2 ? h("span.number", {}, part) : part));
}

export function labelledFact(label, content) {
  return h("p.fact", {}, h("span.faint", {}, label), h("span", {}, content));
}

function reproducerForm(session, finding) {
  const ask = (given) => session.host.ask("reproduce", { finding: finding.place, ...given });
  return writingForm(session, "Write reproducer", "Folder for the reproducer", finding.folder, ask);
}

/** A button and a path. `ask` answers with what it `wrote`, or says that the place is `occupied` or the case `large`. */
function writingForm(session, action, label, suggestion, ask) {
  const outcome = h("span.outcome", { role: "status" });
  const tell = (state, ...content) => {
    outcome.dataset.state = state;
    fill(outcome, content);
  };
  const write = async (given) => {
    if (outcome.dataset.state === "busy") return;
    if (outcome.querySelector(":focus")) session.emit("focus");
    tell("busy", "Writing…");
    const confirm = (question, answer, consent) =>
      tell("asking", `${question} `, h("button", { onclick: () => write({ ...given, ...consent }) }, answer));
    try {
      const { wrote, occupied, large } = await ask(given);
      if (wrote) tell("done", wrote);
      else if (large) confirm(large, "Write it all the same", { large: true });
      else confirm(occupied, "Replace it", { replace: true });
    } catch (error) {
      tell("failed", `Not written. ${error.message}`);
    }
  };
  const onkeydown = (event) =>
    event.key === "Enter" && !event.shiftKey && !event.ctrlKey && write({ path: field.value });
  const field = h("input", { type: "text", value: suggestion, "aria-label": label, onkeydown });
  const button = h("button.primary", { onclick: () => write({ path: field.value }) }, action);
  return h(".bar.wrap", {}, button, "to", field, outcome);
}

/** One pane for the whole report, since a repair treats every fault. */
export function repairOffer(session) {
  if (session.host.live && session.report.repairable) session.repairPane ??= repairPane(session);
  return session.repairPane;
}

function repairPane(session) {
  const outcome = h("span.outcome", { role: "status" });
  const onclick = async () => {
    if (outcome.dataset.state === "busy") return;
    outcome.dataset.state = "busy";
    fill(outcome, "Trying edits, and checking each on the target…");
    try {
      const repair = await session.host.ask("repair", {});
      if (pane.querySelector(":focus")) session.emit("focus");
      fill(pane, repairResult(session, repair));
    } catch (error) {
      outcome.dataset.state = "failed";
      fill(outcome, `Not repaired. ${error.message}`);
    }
  };
  const title = "Edit a copy of the model so that it converts correctly, as report.repair() does";
  const pane = h(".repair", {}, h(".bar.wrap", {}, h("button", { onclick, title }, "Try a repair"), outcome));
  return pane;
}

function repairResult(session, { status, edits, facts, remaining, check, checked, path }) {
  const link = (node) => stepLink(session, session.places.get(node));
  const edit = ({ nodes, description, conditions }) =>
    labelledFact("Edit", [nodes.slice(0, 3).map(link), [description, ...conditions].join(" ")]);
  const ask = (given) => session.host.ask("save repair", given);
  return [
    h("b", {}, REPAIR_OUTCOMES[status]),
    h(".edits", {}, edits.map(edit)),
    facts.map(([label, text]) => labelledFact(label, text)),
    labelledFact("Check", [sign(checked === "inconclusive" ? "unchecked" : checked), ` ${check}`]),
    remaining.length > 0 && labelledFact("Left", `${counted(remaining.length, "finding")}, first ${remaining[0]}`),
    edits.length > 0 && writingForm(session, "Save the model", "File for the repaired model", path, ask),
  ];
}
