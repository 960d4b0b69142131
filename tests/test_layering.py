"""The structure that docs/development.md describes. An import counts wherever it stands, also a lazy one."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import onnxdbg

PACKAGE = Path(onnxdbg.__file__).parent
LAYERS = [  # from the top; a module imports only from its own part and from the lines below
    "__main__",
    "cli",
    "__init__",
    "testing inspectors",
    "sweep",
    "api",
    "repairing",
    "gate",
    "present",
    "search",
    "tolerance",
    "engine",
    "targets",
    "worker",
    "measure",
    "inputs",
    "graph",
    "base",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
CORE = ("engine.", "tolerance.", "search.target.", "search.regions.", "search.rewrite.")
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
# Private attributes of other libraries, for which they have no public name.
FOREIGN = {"_exit", "_schema", "_construct_nodes", "_nodes", "_DEFAULT_REWRITE_RULES"}


def module_named(name):
    inner = name.removeprefix("onnxdbg").removeprefix(".")
    return next((one for one in (inner, f"{inner}.__init__".lstrip(".")) if one in TREES), None)


def at_run_time(node):
    """Like ast.walk, without what only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from at_run_time(child)


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (module_named(one.name) for one in node.names if one.name.startswith("onnxdbg"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("onnxdbg"):
            for one in node.names:
                yield module_named(f"{node.module}.{one.name}") or module_named(node.module)


LINKS = sorted({(name, other) for name, tree in TREES.items() for other in imports(ast.walk(tree))})


def part_of(module):
    return module.partition(".")[0]


def folder_of(module):
    return module.rpartition(".")[0]


def nodes_of(kind, within=""):
    trees = {name: tree for name, tree in TREES.items() if name.startswith(within)}
    return [(name, node) for name, tree in trees.items() for node in ast.walk(tree) if isinstance(node, kind)]


def test_imports_go_only_downward():
    parts = [(name, other, part_of(name), part_of(other)) for name, other in LINKS]
    assert [(name, other) for name, other, a, b in parts if a != b and LEVEL[b] <= LEVEL[a]] == []


def test_no_modules_import_each_other_in_a_cycle():
    """Inside one folder a module may name the class that it serves, for the type checker alone."""
    needs = {name: set(imports(at_run_time(tree))) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(TREES)


def test_no_folder_imports_the_underscore_modules_of_another():
    private = [(name, other) for name, other in LINKS if "._" in other.removesuffix(".__init__")]
    assert [(name, other) for name, other in private if folder_of(name) != folder_of(other)] == []


def test_the_package_stays_small_enough_to_find_ones_way():
    folders = Counter(map(folder_of, TREES))
    assert len(TREES) <= 280 and max(folders.values()) <= 22, folders


def test_no_private_attribute_of_another_object_is_used():
    used = {
        (name, ast.unparse(node))
        for name, node in nodes_of(ast.Attribute)
        if node.attr.startswith("_") and not node.attr.endswith("__") and node.attr not in FOREIGN
        if ast.unparse(node.value) not in ("self", "cls", "super()")
    }
    assert sorted(used) == []


def test_only_a_saved_report_is_given_a_status():
    assert {name for name, given in nodes_of(ast.keyword) if given.arg == "saved_status"} == {"present.saved"}


def test_one_module_of_the_core_makes_steps_and_findings():
    calls = nodes_of(ast.Call, CORE)
    assert {name for name, call in calls if getattr(call.func, "id", "") in ("Step", "Finding")} == {
        "engine.results"
    }


def test_no_decision_compares_a_sentence():
    sentences = [
        (name, side.value)
        for name, comparison in nodes_of(ast.Compare, CORE)
        for side in (comparison.left, *comparison.comparators)
        if isinstance(side, ast.Constant) and " " in str(side.value)
    ]
    assert sentences == []


def test_each_class_of_the_core_says_what_it_is():
    classes = nodes_of(ast.ClassDef, CORE)
    assert [(name, node.name) for name, node in classes if not ast.get_docstring(node)] == []
