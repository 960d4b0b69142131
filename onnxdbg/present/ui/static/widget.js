// The debugger as an anywidget. widget.py is the other end.
import { mount } from "./app.js";
import { unpack } from "./dom.js";
import { connectKernel, recoverFromStall } from "./kernel.js";

async function render({ model, el }) {
  const [report, viewer] = await Promise.all([
    unpack(model.get("_report")),
    unpack(model.get("_viewer")),
    recoverFromStall(model),
  ]);
  const kernel = connectKernel(model, el, (...event) => session.emit(...event));
  const host = {
    live: true,
    selected(name) {
      model.set("selected", name);
      model.save_changes();
    },
    ask: kernel.ask,
  };
  const session = mount(el, { report, viewer, host, mode: model.get("_mode"), selected: model.get("selected") });
  const follow = () => session.selectNode(model.get("selected"));
  model.on("change:selected", follow);
  return () => {
    model.off("change:selected", follow);
    kernel.close();
    session.emit("close");
  };
}

export default { render };
