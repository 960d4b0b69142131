// Which keys are the debugger's, and which must still reach the notebook around it.

const SUPPRESS = "data-lm-suppress-shortcuts";

/** Saving, running a cell and leaving the output. A bare key such as "x" would cut the cell. */
export function isForNotebook({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  return ctrlKey || metaKey || altKey || key === "Escape" || (key === "Enter" && shiftKey);
}

/** Keeps JupyterLab from taking the debugger's keys for its own commands. Returns a function that ends this. */
export function shareKeys(root) {
  // On the window and while capturing, so as to come before JupyterLab's own listener.
  const decide = (event) => {
    if (event.composedPath().includes(root)) root.toggleAttribute(SUPPRESS, !isForNotebook(event));
  };
  addEventListener("keydown", decide, true);
  root.addEventListener("keydown", (event) => {
    // Also the keys of a slider or a menu: a notebook that hears an arrow key moves the focus to a cell.
    if (!isForNotebook(event)) event.stopPropagation();
    // JupyterLab has no command for Escape in an output, so the cell must be handed the focus.
    if (event.key === "Escape") root.closest(".jp-Cell")?.focus();
  });
  return () => removeEventListener("keydown", decide, true);
}

/** What it takes to repeat a key press outside Netron's frame. */
export function describeKey({ key, code, keyCode, shiftKey, ctrlKey, metaKey, altKey }) {
  return { key, code, keyCode, shiftKey, ctrlKey, metaKey, altKey, bubbles: true, cancelable: true };
}
