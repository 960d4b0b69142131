// Runs Netron's modules from text, and stands in for the browser host that it would otherwise bring.

/** Relative imports cannot resolve from a blob, so each is pointed at a blob of its own. */
export function moduleLoader(files) {
  const urls = new Map();
  const urlOf = (name) => {
    if (!Object.hasOwn(files, name)) throw new Error(`Netron's ${name} is not loaded here.`);
    if (!urls.has(name)) {
      const source = files[name]
        .replace(/from '\.\/([\w-]+\.js)'/g, (_, imported) => `from '${urlOf(imported)}'`)
        .replace(/import\('\.\/([\w-]+\.js)'\)/g, "globalThis.loadNetronModule('$1')");
      urls.set(name, scriptUrl(source));
    }
    return urls.get(name);
  };
  return (globalThis.loadNetronModule = async (name) => import(urlOf(name)));
}

function scriptUrl(source) {
  return URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
}

/** Takes the styles and body of Netron's page, without its scripts, icons and links. */
export function adoptPage(files, style) {
  const page = new DOMParser().parseFromString(
    files["index.html"].replace(/<(meta|link|script)\b.*/g, ""),
    "text/html",
  );
  for (const link of page.querySelectorAll("a")) link.removeAttribute("href");
  for (const css of [files["grapher.css"], ...[...page.querySelectorAll("style")].map((s) => s.textContent), style]) {
    document.head.appendChild(document.createElement("style")).textContent = css;
  }
  document.body.replaceWith(page.body);
  // Netron focuses its canvas on every draw, which would take the keyboard from the notebook.
  const canvas = document.getElementById("target");
  canvas.focus = () => document.hasFocus() && HTMLElement.prototype.focus.call(canvas, { preventScroll: true });
}

/** Returns a function that switches the theme, which Netron itself takes only from the browser. */
export function themeSwitch() {
  const rules = [...document.styleSheets].flatMap((sheet) => [...sheet.cssRules]);
  const darkRules = rules.filter((rule) => rule.media?.mediaText.includes("prefers-color-scheme: dark"));
  return (dark) => darkRules.forEach((rule) => (rule.media.mediaText = dark ? "all" : "not all"));
}

export function netronHost(files, load, operators, fail) {
  // A module worker does not start from a blob on a file:// page; a classic one does.
  const layout = scriptUrl(`${files["dagre.js"].replace(/^export .*/m, "")}
    onmessage = ({ data }) => {
      try {
        dagre.layout(data.nodes, data.edges, data.layout, data.state);
        postMessage(data);
      } catch (error) {
        postMessage({ type: "error", message: error.message });
      }
    };`);
  const ignored = "view start get set delete update event execute export openURL exception".split(" ");
  return {
    ...Object.fromEntries(ignored.map((name) => [name, () => {}])),
    window,
    document,
    type: "Embedded",
    version: "",
    environment: (name) =>
      ({ menu: true, name: "Netron", platform: /Mac/.test(navigator.platform) ? "darwin" : "" })[name],
    require: (id) => load(`${id.replace("./", "")}.js`),
    asset: async () => operators,
    worker: () => new Worker(layout),
    // Netron takes an answer to its "this may take long" notice as Cancel, so that one is never answered.
    message: (text, isError) => (isError ? fail(new Error(text)) : text && new Promise(() => {})),
  };
}
