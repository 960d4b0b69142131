// Inside the sandboxed frame: Netron, with verdicts painted on and its selection linked. graphs.js is the other end.
import { Atlas } from "./atlas.js";
import { latestOnly } from "./dom.js";
import { describeKey, isForNotebook } from "./keys.js";
import { adoptPage, moduleLoader, netronHost, themeSwitch } from "./netron_host.js";

const tell = (type, details) => parent.postMessage({ type, ...details }, "*");
const fail = (error) => tell("error", { message: error.message });
const state = {
  given: null, // what the parent sent to open
  view: null,
  atlas: null,
  setTheme: null,
  opened: false,
  selection: null,
  described: null, // the node in Netron's side panel
  whole: false, // the user asked for all of a large graph
  stale: false, // the picture must be laid out again
};

/** The selected nodes, of those that Netron draws. */
function selectedEntries() {
  const known = (names) => names.map((name) => state.atlas.entries.get(name)).filter(Boolean);
  const direct = known(state.selection.names);
  return direct.length ? { entries: direct, direct: true } : { entries: known(state.selection.nearby).slice(0, 1) };
}

function sidebarIsOpen() {
  return document.getElementById("sidebar").style.opacity === "1";
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function paint() {
  const { view, atlas, given } = state;
  const graph = view.activeTarget;
  for (const node of [graph, ...view.target.blocks].flatMap((part) => part.nodes)) {
    const drawn = view.target.find(node);
    const name = atlas.nameOf(node);
    const mark = given.marks.get(name);
    if (!drawn?.element) continue;
    Object.assign(drawn.element.dataset, { node: name, verdict: mark?.verdict ?? "none" });
    if (!mark) continue;
    node.description = mark.text;
    const at = (x) => ({ class: "badge", transform: `translate(${x},0)` });
    drawn.element.append(
      svg("g", at(0), svg("circle", { r: 7 }), svg("text", {}, mark.sign), svg("title", {}, mark.text)),
    );
    if (mark.cpu) {
      drawn.element.dataset.cpu = "true";
      drawn.element.append(
        svg(
          "g",
          at(drawn.width),
          svg("rect", { x: -13, y: -8, width: 26, height: 13, rx: 3 }),
          svg("text", { y: -1.5 }, "CPU"),
        ),
      );
    }
  }
  for (const stub of [...graph.inputs, ...graph.outputs].filter((argument) => argument.leadsTo)) {
    const { element } = view.target.find(stub);
    element.classList.add("stub");
    element.addEventListener(
      "click",
      (event) => (event.stopPropagation(), tell("click", { name: atlas.nameOf(stub.leadsTo) })),
      true,
    );
  }
  for (const { label: edge } of view.target.edges.values())
    edge.labelElement?.classList.toggle("differs", Boolean(edge.differs));
  const total = atlas.wholes.get(graph)?.nodes.length ?? 0;
  tell("drawn", { shown: graph.nodes.length, total, croppable: atlas.croppable(graph) });
}

/** Outlines the selection, and centres it: "always", when it is "far" from the middle, or "never". */
function highlight(centre) {
  const { entries, direct } = selectedEntries();
  const elements = entries.map(({ node }) => state.view.target?.find(node)?.element).filter(Boolean);
  for (const element of document.querySelectorAll("[data-selected]")) delete element.dataset.selected;
  for (const element of elements) element.dataset.selected = direct ? "true" : "nearby";
  if (!elements.length || centre === "never") return;
  const canvas = document.getElementById("target");
  const boxes = elements.map((element) => element.getBoundingClientRect());
  const offset = (from, to, room) => {
    const [low, high] = [Math.min(...boxes.map((box) => box[from])), Math.max(...boxes.map((box) => box[to]))];
    const middle = high - low < room ? (low + high) / 2 : (boxes.at(-1)[from] + boxes.at(-1)[to]) / 2;
    return centre === "always" || Math.abs(middle - room / 2) > room / 4 ? middle - room / 2 : 0;
  };
  canvas.scrollBy(offset("left", "right", canvas.clientWidth), offset("top", "bottom", canvas.clientHeight));
}

/** Brings the selection into the picture, by entering subgraphs or moving the window. */
const reveal = latestOnly(async (still) => {
  const { view, atlas } = state;
  const [entry] = selectedEntries().entries;
  const renamed = entry?.route.some((door) => atlas.doors.get(door.graph).node !== door.node);
  if (entry && (renamed || !view.target?.find(entry.node))) {
    const graphs = [atlas.root, ...entry.route.map((door) => door.graph)];
    for (const door of entry.route) atlas.doors.set(door.graph, door);
    if (view.activeTarget === graphs.at(-1)) state.stale = true;
    while (!graphs.includes(view.activeTarget) && (await view.popTarget()));
    for (const graph of graphs.slice(graphs.indexOf(view.activeTarget) + 1)) await view.pushTarget(graph);
  }
  if (state.stale) await view.render(view.activeTarget, view.activeSignature);
  else highlight(still ? "never" : "far");
  // An open side panel must not go on describing the node that was left.
  if (entry && sidebarIsOpen() && state.described && state.described !== entry.node) view.describe(entry.node);
});

function paintedView(View) {
  return class extends View {
    async render(graph, signature) {
      if (!graph) return super.render(graph, signature);
      state.atlas ??= new Atlas(graph);
      state.stale = false;
      const nodes = selectedEntries().entries.flatMap(({ node, route }) => [node, ...route.map((door) => door.node)]);
      state.atlas.crop(
        graph,
        nodes.filter((node) => state.atlas.homes.get(node) === graph),
        state.whole,
      );
      const zoom = this.target?.zoom ?? (state.atlas.croppable(graph) ? 0.8 : 1);
      tell("drawing");
      await visible();
      const status = await super.render(graph, signature);
      if (status === "") {
        this.target.zoom = zoom;
        paint();
        highlight("always");
      }
      return status;
    }

    async refresh(anchor) {
      await super.refresh(anchor);
      paint();
      highlight("never");
    }

    async pushTarget(graph, caller) {
      if (caller?.type === graph) state.atlas.doors.set(graph, { graph, node: caller, infix: "/" });
      return super.pushTarget(graph, caller);
    }

    // Beside the debugger's own details, Netron's side panel opens only on a second click.
    showNodeProperties(node, source) {
      const again = this.target.find(node)?.element.dataset.selected === "true";
      if (state.given.withProperties || again || source === "sidebar") this.describe(node, source);
      tell("click", { name: state.atlas.nameOf(node) });
    }

    describe(node, source) {
      state.described = node;
      super.showNodeProperties(node, source);
    }
  };
}

/** Netron labels an edge with the declared shape; show the dtype and shape that were seen at run time. */
function labelEdges(Graph) {
  const { setEdge } = Graph.prototype;
  Graph.prototype.setEdge = function (edge) {
    const { atlas, given } = state;
    const name = edge.value?.value.name;
    const from = edge.from.value.leadsTo ?? edge.from.value;
    const candidates = atlas.homes.has(from) ? given.marks.get(atlas.nameOf(from))?.edges : given.inputs;
    const seen = candidates?.find((e) => e.name === name) ?? candidates?.find((e) => e.name.endsWith(`/${name}`));
    if (seen?.label && !this.options.names) Object.assign(edge, { label: seen.label, differs: seen.differs });
    setEdge.call(this, edge);
  };
}

/** Text cannot be measured in a hidden cell, so layout waits. */
function visible() {
  return new Promise((resolve) => {
    const sizes = new ResizeObserver(() => innerWidth && innerHeight && (sizes.disconnect(), resolve()));
    sizes.observe(document.documentElement);
  });
}

function forwardKeys(keys) {
  const forward = (event) => {
    // Netron keeps its own shortcuts, and the Escape that shuts its panel.
    const wanted = ["s", "Enter"].includes(event.key) || (event.key === "Escape" && !sidebarIsOpen());
    if (state.given.inNotebook && wanted && isForNotebook(event)) {
      event.preventDefault();
      event.stopPropagation();
      return tell("shortcut", { press: describeKey(event) });
    }
    const typing =
      event.target.matches("input, select, #menu *") ||
      event.ctrlKey ||
      event.metaKey ||
      event.altKey ||
      event.shiftKey;
    if (typing || !keys.includes(event.key)) return;
    event.preventDefault();
    tell("key", { key: event.key });
  };
  addEventListener("keydown", forward, true);
  // Netron cancels the default of a press, so a click alone would leave the keys with the notebook.
  addEventListener("pointerdown", () => focus(), true);
}

async function open(given) {
  Object.assign(state, { given, selection: given.selection });
  adoptPage(given.files, given.style);
  state.setTheme = themeSwitch();
  state.setTheme(given.dark);
  const load = moduleLoader(given.files);
  const [{ View }, base, grapher] = await Promise.all(
    ["view.js", "base.js", "grapher.js", "onnx.js", "onnx-proto.js"].map(load),
  );
  labelEdges(grapher.Graph);
  const host = netronHost(given.files, load, given.operators, fail);
  const view = (state.view = new (paintedView(View))(host));
  await view.start();
  const fetch = async (name) => Promise.reject(new Error(`${name} is not loaded here.`));
  await view.open({
    identifier: "model.onnx",
    stream: new base.BinaryStream(given.model),
    asset: host.asset,
    require: host.require,
    fetch,
    error() {},
  });
  forwardKeys(given.keys);
  new ResizeObserver(() => highlight("far")).observe(document.getElementById("target"));
  const sidebar = document.getElementById("sidebar");
  new MutationObserver(() => {
    sidebar.classList.toggle("open", sidebarIsOpen());
    tell("panel", { open: sidebarIsOpen() });
  }).observe(sidebar, { attributeFilter: ["style"] });
  state.opened = true;
  await reveal();
}

const handlers = {
  open,
  theme: ({ dark }) => state.setTheme?.(dark),
  select({ selection, still }) {
    state.selection = selection;
    return state.opened && reveal(still);
  },
  whole({ whole }) {
    Object.assign(state, { whole, stale: true });
    return reveal();
  },
};

addEventListener("message", async ({ source, data }) => {
  try {
    if (source === parent) await handlers[data.type]?.(data);
  } catch (error) {
    fail(error);
  }
});
tell("ready");
