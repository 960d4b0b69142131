// The state that the panes share: the report, the selected step and the filter.
import { typesDiffer } from "./format.js";

export class Session {
  /** `host` has ask(kind, arguments), selected(name) and `live`, which is false where there is no kernel. */
  constructor(report, host) {
    Object.assign(this, { report, host, steps: report.steps, tensors: report.tensors });
    this.listeners = {};
    this.index = 0;
    this.edits = report.repair?.edits ?? [];
    this.edit = 0; // the one on show
    this.direction = 1; // of the last move
    this.places = new Map(this.steps.map((step, index) => [step.node, index]));
    this.filter = { text: "", op: "", verdicts: new Set() };
    this.visible = this.steps.map((_, index) => index);
    this.link();
  }

  link() {
    const byName = new Map();
    for (const tensor of this.tensors) tensor.consumers = [];
    this.steps.forEach((step, index) => {
      Object.assign(step, { findings: [], edits: [], faults: [], from: [], to: [] });
      for (const place of step.outputs) {
        this.tensors[place].producer = index;
        byName.set(this.tensors[place].name, place);
      }
      for (const place of new Set(step.inputs.filter(Number.isInteger))) this.tensors[place].consumers.push(index);
    });
    for (const [source, sourceTensor, sink, sinkTensor] of this.report.crossings) {
      this.steps[source].to.push({ tensor: sourceTensor, index: sink });
      this.steps[sink].from.push({ tensor: sinkTensor, index: source });
    }
    this.report.findings.forEach((finding, place) => {
      const steps = finding.nodes.map((node) => this.steps[this.places.get(node)]).filter(Boolean);
      const own = steps.flatMap((step) => step.outputs).find((p) => this.tensors[p].name === finding.tensor);
      Object.assign(finding, { place, shownBy: own ?? byName.get(finding.tensor) });
      for (const step of steps) step.findings.push(finding);
    });
    const stepsOf = (nodes) => nodes.flatMap((node) => this.steps[this.places.get(node)] ?? []);
    this.edits.forEach((edit, place) => stepsOf(edit.nodes).forEach((step) => step.edits.push(place)));
    // A repair that changed no node shows the original, whose faults are then its findings.
    for (const fault of this.edits.length ? this.report.repair.faults : [])
      for (const step of stepsOf(fault.nodes)) step.faults.push(fault);
    // One stop for each fault, however many nodes it needs.
    const starts = this.report.findings.map((finding) => this.places.get(finding.nodes[0]));
    this.stops = [...new Set(starts)].filter((index) => index !== undefined).sort((a, b) => a - b);
  }

  get step() {
    return this.steps[this.index];
  }

  on(event, listener) {
    (this.listeners[event] ??= []).push(listener);
  }

  emit(event, ...args) {
    for (const listener of this.listeners[event] ?? []) {
      try {
        listener(...args);
      } catch (error) {
        if (event !== "error") this.emit("error", error);
      }
    }
  }

  /** `source` is the pane that the user clicked in, which should then hold still. */
  select(index, source) {
    if (!this.steps[index] || index === this.index) return;
    this.direction = Math.sign(index - this.index);
    this.index = index;
    if (this.step.edits.length && !this.step.edits.includes(this.edit)) [this.edit] = this.step.edits;
    this.announce(source);
  }

  /** Two edits can share a node, and an edit of the whole model may have none. */
  selectEdit(place) {
    if (!this.edits[place]) return;
    this.edit = place;
    this.index = this.places.get(this.edits[place].nodes.find((node) => this.places.has(node))) ?? this.index;
    this.announce();
  }

  announce(source) {
    this.emit("leave");
    this.emit("select", source);
    this.host.selected(this.step.node);
  }

  selectNode(name, source) {
    this.select(this.places.get(name), source);
  }

  /** The nearest of `indices` after (1) or before (-1) the selection. */
  beside(indices, direction) {
    return direction > 0 ? indices.find((i) => i > this.index) : indices.findLast((i) => i < this.index);
  }

  move(direction) {
    this.select(this.beside(this.visible, direction));
  }

  /** To the next fault or, in a repair, the next edit. */
  jump(direction) {
    if (this.edits.length) this.selectEdit(this.edit + direction);
    else this.select(this.beside(this.stops, direction));
  }

  /** The steps beyond a subgraph's edge that this one's tensors, or one of them, come "from" or go "to". */
  across(direction, tensor) {
    const crossings = this.step[direction].filter((crossing) => tensor === undefined || crossing.tensor === tensor);
    return [...new Set(crossings.map(({ index }) => index))];
  }

  /** The step that made this one's input, preferring one that differs and passing over constants. */
  producer() {
    const direct = this.step.inputs.filter(Number.isInteger).flatMap((place) => this.tensors[place].producer ?? []);
    const made = [...direct, ...this.across("from")].filter((i) => i !== this.index);
    const differs = (i) => ["diverged", "inherited"].includes(this.steps[i].verdict);
    return made.find(differs) ?? made.find((i) => this.steps[i].op !== "Constant") ?? made[0];
  }

  /** The tensor whose values say most about a step. */
  chiefTensor(step) {
    const blamed = step.findings.find((finding) => finding.shownBy !== undefined)?.shownBy;
    return blamed ?? step.outputs.find((place) => typesDiffer(this.tensors[place])) ?? step.outputs[0];
  }

  consumers() {
    const outputs = this.step.outputs.map((place) => this.tensors[place]);
    return outputs.flatMap(({ name, consumers }) => [...consumers, ...this.across("to", name)]);
  }

  searchable(step) {
    const tensors = [...step.inputs, ...step.outputs].map((t) => (Array.isArray(t) ? t[0] : this.tensors[t].name));
    return [step.node, step.op, ...tensors, this.report.texts[step.source], ...step.findings.map((f) => f.cause)];
  }

  setFilter(changes) {
    const { text, op, verdicts } = Object.assign(this.filter, changes);
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const found = (step) => {
      step.words ??= this.searchable(step).join(" ").toLowerCase();
      return words.every((word) => step.words.includes(word));
    };
    const marks = (step) => [step.verdict, step.fallback && "cpu", step.edits.length && "edited"];
    const wanted = (step) => !verdicts.size || marks(step).some((mark) => verdicts.has(mark));
    this.visible = this.steps.flatMap((step, i) => ((!op || step.op === op) && wanted(step) && found(step) ? i : []));
    this.emit("filter");
  }
}
