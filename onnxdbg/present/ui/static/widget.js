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
  const show = (report) => mount(el, { report, viewer, host, mode: model.get("_mode"), selected: model.get("selected") });
  let session = show(report);
  // The kernel sends another report when a call of a loop is opened.
  const showAnother = async () => {
    const another = await unpack(model.get("_report"));
    session.emit("close");
    el.replaceChildren();
    session = show(another);
  };
  model.on("change:_report", showAnother);
  const follow = () => session.selectNode(model.get("selected"));
  model.on("change:selected", follow);
  return () => {
    model.off("change:selected", follow);
    model.off("change:_report", showAnother);
    kernel.close();
    session.emit("close");
  };
}

export default { render };
