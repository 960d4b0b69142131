// Puts the panes together, in a notebook or on a page of its own.
import { callChart } from "./calls.js";
import { errorChart } from "./chart.js";
import { tensorTable, verdictPane } from "./details.js";
import { fill, h, nameLabel } from "./dom.js";
import { repairBoard } from "./edits.js";
import { sign } from "./format.js";
import { graphPanes } from "./graphs.js";
import { shareKeys } from "./keys.js";
import { nodeList } from "./list.js";
import { Session } from "./session.js";
import { tabs } from "./tabs.js";
import { keyLegend, pressKey, toolbar } from "./toolbar.js";

/** `mode` is "debugger", or "graph" for Netron with little around it. */
export function mount(parent, { report, viewer, host, mode, selected }) {
  const session = new Session(report, host);
  const root = h("", { class: "odbg", tabindex: 0, "data-mode": mode, "data-graphs": report.graphs.length });
  const outcome = report.repair?.status ?? report.status;
  const status = { inconclusive: "unchecked", partial: "unchecked", repaired: "match", failed: "diverged" }[outcome] ?? outcome;
  const header =
    host.live && h(".header", { "data-verdict": status }, sign(status), report.headline, nameLabel(report.model));
  parent.append(root);
  followTheme(session, root);
  if (!session.steps.length) {
    fill(root, header, h("p.empty", {}, "The graph has no nodes."));
    return session;
  }
  session.index = session.places.get(selected) ?? 0;
  session.edit = session.step.edits[0] ?? 0;
  const full = mode === "debugger";
  fill(
    root,
    header,
    host.live && h(".notice", {}, report.warning && `⚠ ${report.warning}`),
    kernelStrip(session),
    report.repair && repairBoard(session),
    full && callChart(session),
    toolbar(session),
    h(
      ".halves",
      {},
      h(
        ".whole",
        {},
        full && (outcome !== "repaired" || report.sites.length > 0) && errorChart(session),
        h(".stage", {}, full && nodeList(session), graphPanes(session, viewer, !full)),
      ),
      h(".details", {}, verdictPane(session), full && [tensorTable(session), tabs(session)]),
    ),
    full && keyLegend(session),
    errorStrip(session),
    waitNotice(session),
  );
  takeKeys(session, root);
  let width = 0;
  const sizes = new ResizeObserver(() => {
    if (root.clientWidth === width) return;
    width = root.clientWidth;
    if (width) session.emit("resize");
  });
  sizes.observe(root);
  session.on("close", () => sizes.disconnect());
  session.emit("select");
  return session;
}

function takeKeys(session, root) {
  session.on("close", shareKeys(root));
  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const typing = target.matches("select, input:not([type=range])") || (target.matches("input") && key.length > 1);
    if (!typing && !event.ctrlKey && !event.metaKey && !event.altKey && pressKey(session, key)) event.preventDefault();
  });
  // A redraw removes the button that had the focus; the keys should stay with the debugger.
  const focus = () => root.focus({ preventScroll: true });
  root.addEventListener(
    "click",
    ({ target }) => target.closest(".odbg-link, .odbg-row, .odbg-edit-row, .odbg-mode, canvas") && focus(),
    true,
  );
  session.on("leave", () => root.querySelector(":is(.odbg-tensors, .odbg-verdict, .odbg-values) :focus") && focus());
  session.on("focus", focus);
  session.on("key", (press) => (focus(), root.dispatchEvent(new KeyboardEvent("keydown", press))));
}

function followTheme(session, root) {
  const preference = matchMedia("(prefers-color-scheme: dark)");
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const named = vscodeThemeKind ?? document.body.dataset.theme ?? document.documentElement.getAttribute("theme");
    const dark = jpThemeLight ? jpThemeLight === "false" : named ? /dark|contrast$/.test(named) : preference.matches;
    if (dark === session.dark) return;
    session.dark = dark;
    root.dataset.theme = dark ? "dark" : "light";
    session.emit("theme");
  };
  const watcher = new MutationObserver(update);
  for (const element of [document.body, document.documentElement]) watcher.observe(element, { attributes: true });
  preference.addEventListener("change", update);
  session.on("close", () => (watcher.disconnect(), preference.removeEventListener("change", update)));
  update();
}

function kernelStrip(session) {
  const strip = h(".notice.kernel", { role: "status" });
  const advice = "You can still step through the graph. For values and buttons, run the notebook's cells again.";
  session.on("disconnect", () => fill(strip, `The kernel that made this view has stopped. ${advice}`));
  return strip;
}

function waitNotice(session) {
  const text = h("span", { role: "status", hidden: "" }, "Waiting for the kernel, which may be busy. You can step on.");
  session.on("waiting", (waiting) => (text.hidden = !waiting));
  return h(".waiting", {}, text);
}

function errorStrip(session) {
  const strip = h(".error", { role: "alert" });
  const dismiss = h("button", { onclick: () => (session.emit("focus"), fill(strip)) }, "Dismiss");
  session.on("error", (error) => fill(strip, h("pre", {}, error.message), dismiss));
  return strip;
}
