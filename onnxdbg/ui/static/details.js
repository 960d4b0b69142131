// The selected node: its verdict and why, its tensors on both sides, and the reproducer.
import { cells, fill, h, nameLabel, table } from "./dom.js";
import { number, sign, typeLabel } from "./format.js";

const MOST_LINKS = 3;

export function verdictPane(session) {
  const pane = h(".verdict", { "aria-live": "polite" });
  session.on("select", () => {
    const { step } = session;
    const told = step.findings.some(
      (finding) => finding.message.includes(step.reason) || step.reason.includes(finding.message.split("\n")[0]),
    );
    pane.dataset.verdict = step.verdict;
    fill(
      pane,
      h(
        ".title",
        {},
        h("span.pill", { "data-verdict": step.verdict }, sign(step.verdict), step.verdict),
        h("b", {}, step.op),
        nameLabel(step.node),
        step.fallback
          ? h("span.cpu", {}, "CPU fallback")
          : step.placement && h("span.tag", {}, `ran on ${step.placement}`),
        step.iteration !== undefined && h("span.tag", {}, `iteration ${step.iteration}`),
      ),
      !told && h("p.reason", {}, step.reason || (step.verdict === "match" && "Compared, and the same within rounding")),
      step.findings.map((finding) => findingCard(session, finding)),
      step.replacedBy && replacements(session, step),
    );
  });
  return pane;
}

function replacements(session, step) {
  const { ops } = session.report.graphs[1] ?? {};
  const label = (name) => h("code.attribute", { title: name }, ops && Object.hasOwn(ops, name) ? ops[name] : name);
  return h(".bar.wrap", {}, h("span.faint", {}, "Became"), step.replacedBy.map(label));
}

function findingCard(session, finding) {
  const members = finding.nodes.map((node) => session.places.get(node));
  return h(
    ".finding",
    {},
    h(
      "p.reason",
      {},
      h("b", {}, `${finding.kind}${finding.sample ? `, sample ${finding.sample}` : ""}: `),
      finding.message,
    ),
    members.length > 1 &&
      h(
        ".bar.wrap",
        {},
        h("span.faint", {}, "Needs all of"),
        members.map((i) => stepLink(session, i)),
      ),
    session.host.live && finding.reproducible && reproducer(session, finding),
  );
}

function reproducer(session, finding) {
  const suggestion = `bug-${finding.place + 1}-${finding.op_types[0].replace(/\W/g, "").toLowerCase()}`;
  const folder = h("input", { type: "text", value: suggestion, "aria-label": "Folder for the reproducer" });
  const outcome = h("span.outcome", { role: "status" });
  const onclick = async () => {
    outcome.textContent = "Writing…";
    try {
      outcome.textContent = `Wrote ${await session.host.ask("reproduce", { finding: finding.place, folder: folder.value })}`;
    } catch (error) {
      outcome.textContent = "Not written; the reason is below.";
      session.emit("error", error);
    }
  };
  return h(".bar.wrap", {}, h("button.primary", { onclick }, "Write reproducer"), "to", folder, outcome);
}

export function stepLink(session, index, arrow) {
  const step = session.steps[index];
  const onclick = (event) => {
    event.stopPropagation();
    session.select(index);
  };
  return step && h("button.link", { title: `Go to ${step.node}`, onclick }, arrow, sign(step.verdict), step.op);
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
  const producedBy = (place) => stepLink(session, tensors[place].producer, "←");
  const links = (indices) => {
    const rest = indices.length - MOST_LINKS;
    return [
      indices.slice(0, MOST_LINKS).map((i) => stepLink(session, i, "→")),
      rest > 0 && moreLinks(session, indices, rest),
    ];
  };
  const row = (role, place, neighbours) => {
    const tensor = tensors[place];
    const given = report.inputs.includes(place);
    return h(
      "tr",
      { "data-tensor": place, onclick: () => choose(place) },
      cells(
        role,
        h("button.plain", { title: "Show its values" }, nameLabel(tensor.name)),
        typeLabel(tensor.expected, tensor.actual),
        given ? "" : typeLabel(tensor.actual, tensor.expected),
        number(tensor.own),
        number(tensor.error),
        given ? h("span.faint", {}, "model input") : neighbours,
      ),
    );
  };
  const inputRow = (input) => {
    if (!Array.isArray(input)) return row("in", input, producedBy(input));
    const [name, ...type] = input;
    return h(
      "tr",
      {},
      cells(
        "in",
        nameLabel(name),
        type.length ? typeLabel(type) : "",
        "",
        "",
        "",
        h("span.faint", {}, type.length ? "weight" : ""),
      ),
    );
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
      step.outputs.map((place) =>
        row("out", place, tensors[place].consumers.length ? links(tensors[place].consumers) : ""),
      ),
      finals.map((place) => row("final", place, h("span.faint", {}, "model output"))),
      blamed.filter((place) => !step.outputs.includes(place)).map((p) => row("fault", p, producedBy(p))),
    ];
    const heads = [
      "",
      "Tensor",
      `Expected (${report.reference})`,
      `Actual (${report.target})`,
      "Own error",
      "Accumulated",
      "From, to",
    ];
    const attributes = step.attributes?.map(([name, value]) =>
      h("code.attribute", { title: value }, h("span.faint", {}, `${name}=`), value),
    );
    fill(pane, attributes && h(".bar.wrap", {}, attributes), h(".scroller", {}, table("tensor-table", heads, rows)));
    choose(session.chiefTensor(step));
  });
  return pane;
}

function moreLinks(session, indices, rest) {
  const onclick = (event) => {
    event.stopPropagation();
    session.emit("focus");
    button.replaceWith(...indices.slice(MOST_LINKS).map((i) => stepLink(session, i, "→")));
  };
  const button = h("button.link", { onclick }, `${rest} more`);
  return button;
}
