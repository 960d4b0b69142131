// Netron's graphs and nodes under the names that steps have, and the cropping of a large graph.

const LARGEST_WHOLE = 250;
const IN_ORDER = 30; // nodes on each side of the selection, so that stepping seldom needs a new layout
const LARGEST_WINDOW = 90;

const valuesOf = (args) => args.flatMap((argument) => argument.value).filter((value) => !value.initializer);

export class Atlas {
  constructor(root) {
    this.root = root;
    this.wholes = new Map(); // graph -> its nodes, inputs and outputs before any cropping
    this.homes = new Map(); // node -> graph
    this.doors = new Map(); // inner graph -> the node that it was entered by; a function has several
    this.entries = new Map(); // step name -> node, and the doors that lead to it
    this.survey(root, "", []);
  }

  survey(graph, prefix, route) {
    this.wholes.set(graph, { nodes: graph.nodes, inputs: graph.inputs, outputs: graph.outputs });
    for (const node of graph.nodes) {
      this.homes.set(node, graph);
      this.entries.set(prefix + node.name, { node, route });
      const doors = node.attributes
        .filter((a) => a.type === "graph")
        .map((a) => ({ graph: a.value, node, infix: `/${a.name}/` }));
      if (node.type.nodes) doors.push({ graph: node.type, node, infix: "/" });
      for (const door of doors.filter((next) => !route.some((passed) => passed.graph === next.graph))) {
        if (!this.doors.has(door.graph)) this.doors.set(door.graph, door);
        this.survey(door.graph, prefix + node.name + door.infix, [...route, door]);
      }
    }
  }

  nameOf(node) {
    const door = this.doors.get(this.homes.get(node));
    return door ? this.nameOf(door.node) + door.infix + node.name : node.name;
  }

  croppable(graph) {
    return this.wholes.get(graph)?.nodes.length > LARGEST_WHOLE;
  }

  /** Makes `graph` show all its nodes, or those around `wanted` with a stub for each cut edge. */
  crop(graph, wanted, whole) {
    if (!this.croppable(graph)) return;
    const all = this.wholes.get(graph);
    const parts = whole ? all : this.around(all, wanted.length ? wanted : [all.nodes[0]]);
    for (const [name, value] of Object.entries(parts))
      Object.defineProperty(graph, name, { value, configurable: true });
  }

  around(all, wanted) {
    const producers = new Map(all.nodes.flatMap((node) => valuesOf(node.outputs).map((value) => [value.name, node])));
    const consumers = new Map();
    for (const node of all.nodes) {
      for (const { name } of valuesOf(node.inputs))
        (consumers.get(name) ?? consumers.set(name, []).get(name)).push(node);
    }
    const middle = all.nodes.indexOf(wanted[0]);
    const kept = new Set([...wanted, ...all.nodes.slice(Math.max(0, middle - IN_ORDER), middle + IN_ORDER)]);
    const reached = new Set(wanted);
    for (const node of reached) {
      const before = valuesOf(node.inputs).map((value) => producers.get(value.name));
      const after = valuesOf(node.outputs).flatMap((value) => consumers.get(value.name)?.slice(0, 6));
      for (const next of [...before, ...after])
        if (next && reached.size < LARGEST_WINDOW - 2 * IN_ORDER) reached.add(next);
      kept.add(node);
    }
    const nodes = all.nodes.filter((node) => kept.has(node));
    const byName = (side) => new Map(nodes.flatMap((node) => valuesOf(node[side])).map((value) => [value.name, value]));
    const [read, made] = [byName("inputs"), byName("outputs")];
    const stubs = (values, outside) =>
      [...values].flatMap(([name, value]) => {
        const leadsTo = outside(name);
        return leadsTo ? { name: `… ${leadsTo.type.name}`, value: [value], leadsTo } : [];
      });
    return {
      nodes,
      inputs: [
        ...all.inputs.filter((input) => read.has(input.name)),
        ...stubs(read, (name) => !made.has(name) && producers.get(name)),
      ],
      outputs: [
        ...all.outputs.filter((output) => made.has(output.name)),
        ...stubs(made, (name) => consumers.get(name)?.find((node) => !kept.has(node))),
      ],
    };
  }
}
