// What lies under the selected node: its values and lowered code, and the report's lists.
import { cells, fill, h, nameLabel, table } from "./dom.js";
import { number } from "./format.js";
import { valuesPane } from "./values.js";

export function tabs(session) {
  const { findings, sites, notes, log } = session.report;
  const pages = [
    ["Values", valuesPane(session)],
    ["Lowered code", loweredPane(session)],
    (findings.length > 1 || findings.length > session.stops.length) && [
      `Findings (${findings.length})`,
      findingTable(session),
    ],
    sites.length && [`Sites (${sites.length})`, siteTable(session)],
    notes.length && [
      `Notes (${notes.length})`,
      h(
        "ul",
        {},
        notes.map((note) => h("li", {}, note)),
      ),
    ],
    log && ["Log", h("pre", {}, log)],
  ].filter(Boolean);
  const open = (chosen) =>
    pages.forEach(([, page], i) => {
      page.hidden = i !== chosen;
      buttons[i].setAttribute("aria-selected", i === chosen);
    });
  const buttons = pages.map(([label], i) => h("button.tab", { role: "tab", onclick: () => open(i) }, label));
  // With no node to blame, the list of sites or findings says more than any one node's values.
  open(!session.stops.length && sites.length + findings.length ? 2 : 0);
  return h(
    "",
    {},
    h(".tabs", { role: "tablist" }, buttons),
    h(
      ".page",
      { role: "tabpanel" },
      pages.map(([, page]) => page),
    ),
  );
}

function loweredPane(session) {
  const pane = h(".lowered");
  session.on("select", () => {
    const text = session.report.texts[session.step.lowered];
    fill(pane, text ? h("pre", {}, text) : h("p.empty", {}, "The converter did not say what it made of this node."));
  });
  return pane;
}

/** A table of things that have `nodes`: a click selects the first, and the selection marks its rows. */
function linkedTable(session, name, heads, entries, columns) {
  const rows = entries.map((entry, i) => {
    const label = h(
      "button.plain",
      {},
      nameLabel(entry.nodes[0] ?? ""),
      entry.nodes.length > 1 && ` +${entry.nodes.length - 1}`,
    );
    const ops = [...new Set(entry.op_types)].join(", ");
    return h(
      "tr",
      { "aria-selected": "false", onclick: () => session.selectNode(entry.nodes[0]) },
      cells(i + 1, label, ops, ...columns(entry)),
    );
  });
  session.on("select", () =>
    entries.forEach((entry, i) => rows[i].setAttribute("aria-selected", entry.nodes.includes(session.step.node))),
  );
  return h(".scroller.long", {}, table(name, ["", "Node", "Operator", ...heads], rows));
}

function findingTable(session) {
  const columns = (finding) => [finding.kind, finding.message.split("\n")[0]];
  return linkedTable(session, "finding-table", ["Kind", ""], session.report.findings, columns);
}

function siteTable(session) {
  const { sites } = session.report;
  const gauge = (key) => {
    const most = Math.max(...sites.map((site) => Number(site[key]) || 0));
    return (site) =>
      site[key] !== null &&
      h("span.gauge", { style: `--share:${most ? Math.max(0, site[key] / most) || 0 : 0}` }, number(site[key]));
  };
  const [cost, remaining] = [gauge("cost"), gauge("remaining")];
  const columns = (site) => [
    cost(site),
    remaining(site),
    number(site.snr_db),
    site.clipped !== null && `${number(100 * site.clipped, 2)}%`,
  ];
  const about =
    "Cost is what a site alone does to the final outputs. Error left is what remains once it and all above it are restored.";
  return h(
    "",
    {},
    h("p.faint", {}, about),
    linkedTable(session, "site-table", ["Cost", "Error left", "SNR (dB)", "Clipped"], sites, columns),
  );
}
