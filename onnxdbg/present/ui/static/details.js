// The selected node: its verdict and why, and its tensors on both sides.
import { findingCard, labelledFact, repairOffer } from "./card.js";
import { cells, fill, h, nameLabel, table } from "./dom.js";
import { editFacts } from "./edits.js";
import { number, rangeText, sign, stepLink, typeLabel } from "./format.js";

const MOST_LINKS = 3;

export function verdictPane(session) {
  const pane = h(".verdict", { "aria-live": "polite" });
  session.on("select", () => {
    const { step } = session;
    const told = step.findings.some(
      (finding) => finding.message.includes(step.reason) || step.reason.includes(finding.message.split("\n")[0]),
    );
    const source = session.report.texts[step.source];
    const allWell = session.report.traced ? "It makes no NaN or infinity" : "Compared, and the same within rounding";
    pane.dataset.verdict = step.verdict;
    fill(
      pane,
      h(
        ".title",
        {},
        h("span.pill", { "data-verdict": step.verdict }, sign(step.verdict), session.report.words[step.verdict]),
        h("b", {}, step.op),
        nameLabel(step.node),
        step.fallback
          ? h("span.cpu", {}, "CPU fallback")
          : step.placement && h("span.tag", {}, `ran on ${step.placement}`),
        step.iteration !== undefined && h("span.tag", {}, `iteration ${step.iteration}`),
      ),
      !told && h("p.reason", {}, step.reason || (step.verdict === "match" && allWell)),
      source && !step.findings.some((finding) => finding.source) && labelledFact("Source", h("code", {}, source)),
      step.findings.map((finding) => findingCard(session, finding)),
      step.fallback && !step.findings.length && repairOffer(session),
      session.edits.length ? editFacts(session) : step.replacedBy && replacements(session, step),
    );
  });
  return pane;
}

function replacements(session, step) {
  const { ops } = session.report.graphs[1] ?? {};
  const label = (name) => h("code.attribute", { title: name }, ops && Object.hasOwn(ops, name) ? ops[name] : name);
  return h(".bar.wrap", {}, h("span.faint", {}, "Became"), step.replacedBy.map(label));
}

/** Emits "tensor" with the place of the tensor whose values should be shown. */
export function tensorTable(session) {
  const { tensors, report } = session;
  const pane = h(".tensors");
  const choose = (place) => {
    for (const row of pane.querySelectorAll("tr[data-tensor]")) {
      row.setAttribute("aria-selected", row.dataset.tensor === String(place));
    }
    session.emit("tensor", place);
  };
  const links = (indices, arrow) => {
    const rest = indices.length - MOST_LINKS;
    return [
      indices.slice(0, MOST_LINKS).map((i) => stepLink(session, i, arrow)),
      rest > 0 && moreLinks(session, indices, rest, arrow),
    ];
  };
  /** The steps that a tensor comes from and goes to, also across the edge of a subgraph. */
  const neighbours = (name, from, to) => [
    links([...from, ...session.across("from", name)], "←"),
    links([...to, ...session.across("to", name)], "→"),
  ];
  const measures = (tensor, given) =>
    report.traced
      ? [typeLabel(tensor.expected), rangeText(tensor.statistics), number(tensor.statistics?.mean)]
      : [
          typeLabel(tensor.expected, tensor.actual),
          given ? "" : typeLabel(tensor.actual, tensor.expected),
          number(tensor.own),
          number(tensor.error),
        ];
  const row = (role, place, last) => {
    const tensor = tensors[place];
    const label = h("button.plain", { title: "Show its values" }, nameLabel(tensor.name));
    const given = role === "in" && tensor.producer === undefined;
    return h("tr", { "data-tensor": place, onclick: () => choose(place) }, cells(role, label, ...measures(tensor, given), last));
  };
  const origin = (text) => text && h("span.faint.origin", {}, text);
  const inputRow = (input) => {
    if (Array.isArray(input)) {
      const [name, ...type] = input;
      const blanks = Array(report.traced ? 2 : 3).fill("");
      const last = [origin(type.length > 0 && "weight"), neighbours(name, [], [])];
      return h("tr", {}, cells("in", nameLabel(name), type.length ? typeLabel(type) : "", ...blanks, last));
    }
    const { name, producer = [], weight } = tensors[input];
    const kind = report.inputs.includes(input) ? "model input" : weight && "weight";
    return row("in", input, [origin(kind), neighbours(name, [producer].flat(), [])]);
  };

  session.on("select", () => {
    const { step } = session;
    const names = step.outputs.map((place) => tensors[place].name);
    const finals = report.outputs.filter(
      (place) => names.includes(tensors[place].name) && !step.outputs.includes(place),
    );
    const blamed = step.findings.map((finding) => finding.shownBy).filter((place) => place !== undefined);
    const rows = [
      step.inputs.map(inputRow),
      step.outputs.map((place) => row("out", place, neighbours(tensors[place].name, [], tensors[place].consumers))),
      finals.map((place) => row("final", place, origin("model output"))),
      blamed
        .filter((place) => !step.outputs.includes(place))
        .map((place) => row("fault", place, stepLink(session, tensors[place].producer, "←"))),
    ];
    const compared = [`Expected (${report.reference})`, `Actual (${report.target})`, "Own error", "Accumulated"];
    const heads = ["", "Tensor", ...(report.traced ? ["Type", "Range", "Mean"] : compared), "From, to"];
    const attributes = step.attributes?.map(([name, value]) =>
      h("code.attribute", { title: value }, h("span.faint", {}, `${name}=`), value),
    );
    fill(pane, attributes && h(".bar.wrap", {}, attributes), h(".scroller", {}, table("tensor-table", heads, rows)));
    choose(session.chiefTensor(step));
  });
  return pane;
}

function moreLinks(session, indices, rest, arrow) {
  const onclick = (event) => {
    event.stopPropagation();
    session.emit("focus");
    button.replaceWith(...indices.slice(MOST_LINKS).map((i) => stepLink(session, i, arrow)));
  };
  const button = h("button.link", { onclick }, `${rest} more`);
  return button;
}
