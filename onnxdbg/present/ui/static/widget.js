// The debugger as an anywidget. widget.py is the other end.
import { mount } from "./app.js";
import { unpack } from "./dom.js";

function noKernel() {
  return Object.assign(new Error("The kernel has stopped; run the notebook's cells again."), { expected: true });
}

async function render({ model, el }) {
  const [report, viewer] = await Promise.all([unpack(model.get("_report")), unpack(model.get("_viewer"))]);
  const pending = new Map();
  const host = {
    live: true,
    selected(name) {
      model.set("selected", name);
      model.save_changes();
    },
    ask: (kind, args) =>
      new Promise((resolve, reject) => {
        // Every view of a widget hears every answer, so a counter would not do.
        const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
        pending.set(id, { resolve, reject });
        try {
          if (!connected()) throw noKernel();
          model.send({ id, kind, arguments: args });
        } catch {
          queueMicrotask(disconnect);
        }
      }),
  };
  // ipywidgets marks a view that has no kernel, as in an exported page, and sends nothing from it.
  const connected = () => !el.closest(".jupyter-widgets-disconnected");
  const disconnect = () => {
    for (const { reject } of pending.values()) reject(noKernel());
    pending.clear();
    session.emit("disconnect");
  };
  // A restart leaves a request unanswered. Only JupyterLab tells of one, and only through its kernel object.
  const status = model.widget_manager?.kernel?.statusChanged;
  const watch = (_, state) => /restarting|dead/.test(state) && disconnect();
  status?.connect(watch);
  const session = mount(el, { report, viewer, host, mode: model.get("_mode"), selected: model.get("selected") });
  const follow = () => session.selectNode(model.get("selected"));
  const hear = ({ id, answer, error }) => {
    if (id === null) session.emit("error", new Error(error));
    else if (error) pending.get(id)?.reject(new Error(error));
    else pending.get(id)?.resolve(answer);
    pending.delete(id);
  };
  model.on("change:selected", follow);
  model.on("msg:custom", hear);
  return () => {
    model.off("change:selected", follow);
    model.off("msg:custom", hear);
    status?.disconnect(watch);
    session.emit("close");
  };
}

export default { render };
