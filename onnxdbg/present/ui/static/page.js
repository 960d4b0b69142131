// The debugger on an offline page, where the only slices are those that page.py put in.
import { mount } from "./app.js";
import { fromBase64, unpack } from "./dom.js";

const embedded = JSON.parse(document.getElementById("contents").textContent);
const [report, viewer, slices] = await Promise.all(
  ["report", "viewer", "slices"].map((part) => unpack(fromBase64(embedded[part]))),
);
const host = {
  live: false,
  selected() {},
  ask: async (_, { tensor, numbers }) =>
    slices[tensor]?.find((view) => numbers === undefined || view.numbers === numbers),
};
const main = document.getElementById("debugger");
const session = mount(main, { report, viewer, host, mode: "debugger", selected: embedded.selected });
const goTo = (hash) => {
  const [, kind, place] = hash.match(/^#(step|edit)-(\d+)$/) ?? [];
  if (place === undefined) return;
  if (kind === "edit") session.selectEdit(Number(place));
  else session.select(Number(place));
  session.emit("focus");
  main.scrollIntoView();
};
addEventListener("hashchange", () => goTo(location.hash));
// A second click on one link changes no address.
addEventListener("click", ({ target }) => target.hash === location.hash && goTo(location.hash));
goTo(location.hash);
