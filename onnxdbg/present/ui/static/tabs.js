// What lies under the selected node: its values and lowered code, and the report's lists.
import { fill, h } from "./dom.js";
import { faultsOf, findingTable, siteTable } from "./lists.js";
import { valuesPane } from "./values.js";

export function tabs(session) {
  const { findings, sites, notes, log, texts, traced } = session.report;
  const pages = [
    ["Values", valuesPane(session)],
    (!traced || session.steps.some((step) => texts[step.lowered])) && ["Lowered code", loweredPane(session)],
    (findings.length > 1 || findings.length > session.stops.length) && [
      `Findings (${faultsOf(session.report).length})`,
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
  const onlyLoss = sites.length && findings.every((finding) => finding.kind === "accuracy");
  const overview = pages.findIndex(([label]) => label.startsWith(onlyLoss ? "Sites" : "Findings"));
  open(session.stops.length ? 0 : Math.max(0, overview));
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
