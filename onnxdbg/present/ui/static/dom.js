// Small helpers for building the page. Strings become text nodes, so a name from a model is never markup.

export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.map((name) => `odbg-${name}`));
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function table(name, heads, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      heads.map((text) => h("th", {}, text)),
    ),
  );
  return h(`table.table.${name}`, {}, head, h("tbody", {}, rows));
}

export function cells(...contents) {
  return contents.map((content) => h("td", {}, content));
}

/** A name that loses its start, not its end, when it is too long. */
export function nameLabel(name) {
  return h("span.name", { title: name }, h("bdi", {}, name));
}

export function cssValue(element, name) {
  return getComputedStyle(element).getPropertyValue(`--odbg-${name}`).trim();
}

export function fromBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

export function unpack(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Runs `task` once at a time; of the calls made meanwhile, only the last is run afterwards. */
export function latestOnly(task) {
  let running = false;
  let waiting = null;
  return async (...args) => {
    waiting = args;
    if (running) return;
    running = true;
    try {
      while (waiting) {
        const next = waiting;
        waiting = null;
        await task(...next);
      }
    } finally {
      running = false;
    }
  };
}
