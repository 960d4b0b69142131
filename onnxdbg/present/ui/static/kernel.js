// Requests to the kernel, and what keeps them working when a message is lost. widget.py answers them.

const PATIENCE = 3000; // milliseconds before the user is told of a wait, and the request is sent again

function noKernel() {
  return Object.assign(new Error("The kernel has stopped; run the notebook's cells again."), { expected: true });
}

/**
 * anywidget gives a widget two seconds to load. If the page stalls for longer, it still shows the widget, but drops
 * every message from the kernel from then on. This hands the messages to ipywidgets' own handler instead, and asks
 * again for the state. It does nothing in a host that has no such models, such as marimo.
 */
export async function recoverFromStall(model) {
  const inner = await Promise.resolve()
    .then(() => model.widget_manager.get_model(model.get("_id")))
    .catch(() => null);
  if (!inner?.comm || !inner._handle_comm_msg) return;
  try {
    await inner._handle_comm_msg({ content: { data: {} } });
  } catch {
    const { _handle_comm_msg: handler } = Object.getPrototypeOf(Object.getPrototypeOf(inner));
    inner._handle_comm_msg = handler.bind(inner);
    inner.comm.on_msg(inner._handle_comm_msg);
    inner.comm.send({ method: "request_state" }, {});
  }
}

/** `tell` hears "waiting" with whether a request is overdue, "disconnect", and "error" for one that nobody asked for. */
export function connectKernel(model, element, tell) {
  const pending = new Map();
  const showWait = () =>
    tell(
      "waiting",
      [...pending.values()].some((request) => request.overdue),
    );
  const take = (id) => {
    const request = pending.get(id);
    pending.delete(id);
    clearTimeout(request?.timer);
    showWait();
    return request;
  };
  const disconnect = () => {
    for (const id of [...pending.keys()]) take(id).reject(noKernel());
    tell("disconnect");
  };
  // A lost request looks like a busy kernel, so both are sent again. The kernel does the work of an id only once.
  const send = (message, delay) => {
    const request = pending.get(message.id);
    request.timer = setTimeout(() => {
      request.overdue = true;
      showWait();
      send(message, 2 * delay);
    }, delay);
    try {
      // ipywidgets marks a view that has no kernel, as in an exported page, and sends nothing from it.
      if (element.closest(".jupyter-widgets-disconnected")) throw noKernel();
      model.send(message);
    } catch {
      queueMicrotask(disconnect);
    }
  };
  const hear = ({ id, answer, error }) => {
    if (id === null) tell("error", new Error(error));
    else if (error) take(id)?.reject(new Error(error));
    else take(id)?.resolve(answer);
  };
  // A restart leaves a request unanswered. Only JupyterLab tells of one, and only through its kernel object.
  const status = model.widget_manager?.kernel?.statusChanged;
  const watch = (_, state) => /restarting|dead/.test(state) && disconnect();
  status?.connect(watch);
  model.on("msg:custom", hear);
  return {
    ask: (kind, args) =>
      new Promise((resolve, reject) => {
        // Every view of a widget hears every answer, so a counter would not do.
        const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
        pending.set(id, { resolve, reject });
        send({ id, kind, arguments: args }, PATIENCE);
      }),
    close() {
      for (const { timer } of pending.values()) clearTimeout(timer);
      model.off("msg:custom", hear);
      status?.disconnect(watch);
    },
  };
}
