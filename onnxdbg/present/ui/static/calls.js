// The error of each call of a loop, on a logarithmic scale. A click asks the kernel for that call's steps.
import { fill, h } from "./dom.js";
import { number } from "./format.js";

const CALL_DECADES = 8;

/** The powers of ten between which the errors are drawn. */
function callScale(errors) {
  const powers = errors.filter((error) => error > 0).map(Math.log10);
  if (!powers.length) return { low: -8, high: 0 };
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b)));
  const lowest = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  return { low: Math.max(Math.min(lowest, high - 2), high - CALL_DECADES), high };
}

function isFlipped(call) {
  return call.actual_token !== null && call.actual_token !== call.expected_token;
}

function describeCall(call, index) {
  return [
    `Call ${index}`,
    call.error === null ? "not run" : `error ${number(call.error)}`,
    call.state_error !== null && `state ${number(call.state_error)}`,
    isFlipped(call) && `token ${call.actual_token} for ${call.expected_token}, margin ${number(call.margin)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

export function callChart(session) {
  const { loop } = session.report;
  if (!loop) return null;
  const { calls, shown } = loop;
  const { low, high } = callScale(calls.flatMap((call) => [call.error, call.state_error]));
  // An error that is not finite comes as text.
  const height = (error) => {
    const share = typeof error === "string" ? 1 : (Math.log10(error) - low) / (high - low);
    return `${100 * Math.min(1, Math.max(0, share))}%`;
  };
  const readout = h("span.readout", { role: "status" });
  let opening = false;
  const say = (text) => opening || fill(readout, text);
  const rest = () => say(`The steps below show call ${shown}, on the reference's state.`);
  const open = async (call) => {
    if (opening) return;
    if (!loop.runs || !session.host.live) return say("Only the notebook that made this report can run a call again.");
    say(call === null ? "" : `Running call ${call}…`);
    opening = true;
    await session.host.ask("call", { call }).catch((error) => session.emit("error", error));
    opening = false;
    rest();
  };
  const column = (call, index) => {
    const label = describeCall(call, index);
    return h(
      ".call",
      {
        role: "option",
        "aria-label": label,
        "aria-selected": String(index === shown),
        "data-flipped": isFlipped(call) && "",
        onclick: () => open(index),
        onpointerenter: () => say(label),
      },
      h(".call-error", { style: `height: ${height(call.error)}` }),
      call.state_error !== null && h(".call-state", { style: `bottom: ${height(call.state_error)}` }),
    );
  };
  rest();
  return h(
    ".chart.calls",
    {},
    h(
      ".legend",
      {},
      h("span.line-key", {}, "error by call"),
      calls.some((call) => call.state_error !== null) && h("span.dot-key", {}, "error of the state"),
      calls.some(isFlipped) && h("span", {}, "✕ another token"),
      loop.opened && h("button.link", { onclick: () => open(null) }, "Back to all calls"),
      readout,
    ),
    h(
      ".call-plot",
      { onpointerleave: rest },
      h(".call-scale", {}, h("span", {}, number(10 ** high)), h("span", {}, number(10 ** low))),
      h(".call-columns", { role: "listbox", "aria-label": "Error by call" }, calls.map(column)),
    ),
  );
}
