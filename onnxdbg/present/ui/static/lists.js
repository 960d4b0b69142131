// The report's own lists: its findings, and the sites where a rewrite loses accuracy.
import { cells, fill, h, nameLabel, table } from "./dom.js";
import { counted, number } from "./format.js";

const MOST_PLACES = 200;

/** A row that selects the node `opens`, and is marked while the selection is one of `nodes`. */
function linkedRow(session, nodes, opens, contents) {
  const onclick = () => session.selectNode(opens);
  const row = h("tr", { "aria-selected": "false", onclick }, cells(...contents));
  const members = new Set(nodes);
  session.on("select", () => row.setAttribute("aria-selected", members.has(session.step.node)));
  return row;
}

function nodesLabel(nodes, first = nodes[0]) {
  if (!nodes.length) return "The whole model";
  return h("button.plain", {}, nameLabel(first), nodes.length > 1 && ` +${nodes.length - 1}`);
}

/** Findings with the repeats of each fault together. */
export function faultsOf(report) {
  const faults = [];
  for (const finding of report.findings) {
    faults[finding.group] ??= [];
    faults[finding.group].push(finding);
  }
  return faults;
}

export function findingTable(session) {
  const rows = faultsOf(session.report).map((repeats, rank) => {
    const [first] = repeats;
    const operators = [...new Set(first.op_types)].join(", ");
    // Without a node there is no card, so the row has to say all.
    const message = first.nodes.length ? first.message.split("\n")[0] : first.message;
    const nodes = repeats.flatMap((finding) => finding.nodes);
    const contents = [rank + 1, nodesLabel(first.nodes), operators, first.kind, [message, placeList(session, repeats)]];
    return linkedRow(session, nodes, first.nodes[0], contents);
  });
  return h(".scroller.long", {}, table("finding-table", ["", "Node", "Operator", "Kind", ""], rows));
}

function placeList(session, repeats) {
  const link = ({ nodes: [node = ""] }) =>
    h("", {}, h("button.link", { onclick: () => session.selectNode(node) }, nameLabel(node)));
  return (
    repeats.length > 1 &&
    h(
      "details.places",
      { onclick: (event) => event.stopPropagation() },
      h("summary", {}, `At ${counted(repeats.length, "place")}`),
      repeats.slice(0, MOST_PLACES).map(link),
      repeats.length > MOST_PLACES && "Press n for the others.",
    )
  );
}

export function siteTable(session) {
  const { sites } = session.report;
  const gauge = (key) => {
    const most = Math.max(...sites.map((site) => Number(site[key]) || 0));
    const share = (site) => (site[key] === "inf" ? 1 : most && (Math.max(0, site[key] / most) || 0));
    return (site) => site[key] !== null && h("span.gauge", { style: `--share:${share(site)}` }, number(site[key]));
  };
  const [cost, remaining] = [gauge("cost"), gauge("remaining")];
  const rows = sites.map((site, rank) =>
    linkedRow(session, site.nodes, site.opens, [
      rank + 1,
      [nodesLabel(site.nodes, site.opens), sourceLine(session, [site.opens, ...site.nodes])],
      cost(site),
      remaining(site),
      number(site.snr_db),
      site.clipped !== null && `${number(100 * site.clipped, 2)}%`,
    ]),
  );
  const heads = [
    "",
    "Node",
    h("span", { title: "What this site alone does to the final outputs" }, "Cost"),
    h("span", { title: "The final error once this site and all above it are restored" }, "Error left"),
    "SNR (dB)",
    "Clipped",
  ];
  return h(".sites", {}, exclusionForm(sites, rows), h(".scroller.long", {}, table("site-table", heads, rows)));
}

/** Of the first of `nodes` that has one. */
function sourceLine({ steps, places, report }, nodes) {
  const source = nodes.map((node) => report.texts[steps[places.get(node)]?.source]).find(Boolean);
  return source && h(".source", { title: source }, source);
}

function copyButton(field) {
  // Not navigator.clipboard, which a server on plain HTTP does not get.
  const onclick = () => {
    field.select();
    if (document.execCommand("copy")) fill(button, "Copied");
  };
  const button = h("button", { onclick }, "Copy");
  return button;
}

function namingForm(code) {
  const properties = { readonly: "", wrap: "off", rows: code.split("\n").length };
  const field = h("textarea.exclusions", { ...properties, "aria-label": "Code that names the nodes" }, code);
  return [
    h(
      "p",
      {},
      "These nodes have no names, and a quantizer needs them. Run this on the loaded model, and quantize that:",
    ),
    h(".bar", {}, field, copyButton(field)),
  ];
}

/** The list of `report.exclusions(count)`, ready to paste into a quantizer's call. */
function exclusionForm(sites, rows) {
  const gain = h("span.faint");
  const list = h("input.exclusions", { type: "text", readonly: "", "aria-label": "Nodes to exclude" });
  const update = () => {
    const count = Math.min(sites.length, Math.max(1, Math.round(amount.valueAsNumber) || 1));
    const nodes = new Set(sites.slice(0, count).flatMap((site) => site.exclusions));
    const { remaining } = sites[count - 1];
    list.value = `[${[...nodes].map((node) => JSON.stringify(node)).join(", ")}]`;
    list.title = `report.exclusions(${count}), for nodes_to_exclude or node_block_list`;
    fill(gain, remaining !== null && `to leave an error of about ${number(remaining)}`);
    fill(copy, "Copy");
    for (const [rank, row] of rows.entries()) row.toggleAttribute("data-excluded", rank < count);
  };
  const copy = copyButton(list);
  const naming = sites.find((site) => site.naming)?.naming;
  const limits = { min: 1, max: sites.length, value: Math.min(3, sites.length) };
  const amount = h("input.amount", { type: "number", "aria-label": "Sites to exclude", oninput: update, ...limits });
  update();
  return [
    naming && namingForm(naming),
    h(".bar.wrap", {}, "Exclude the", amount, "costliest", gain),
    h(".bar", {}, h("code", {}, "nodes_to_exclude="), list, copy),
  ];
}
