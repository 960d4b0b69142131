"""The structure that docs/development.md describes."""

import ast
from pathlib import Path

import pytest

import onnxdbg

PACKAGE = Path(onnxdbg.__file__).parent
LAYERS = [  # from the top; a module imports only from its own line and those below
    "__init__ __main__ cli testing sweep",
    "api comparison report repairing gate",
    "ui render reproduce",
    "export tracing dumps causes",
    "locate rewrite",
    "tolerance",
    "engine",
    "inspectors targets runner",
    "graph records errors writing interrupts phrases tolerance.thresholds runner.store",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
CORE = ("engine", "tolerance", "locate", "rewrite")
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def part_of(module):
    return module if module in LEVEL else module.partition(".")[0]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "onnxdbg":
            yield from (alias.name for alias in node.names if alias.name in LEVEL)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("onnxdbg."):
            yield node.module.removeprefix("onnxdbg.")


def in_core(kind):
    return [
        (name, node)
        for name, tree in TREES.items()
        if part_of(name) in CORE
        for node in ast.walk(tree)
        if isinstance(node, kind)
    ]


def test_no_module_imports_from_a_layer_above_it():
    links = [(name, other) for name, tree in TREES.items() for other in imports(tree)]
    assert [(name, other) for name, other in links if LEVEL[part_of(other)] < LEVEL[part_of(name)]] == []


@pytest.mark.parametrize("front_end", ["locate", "rewrite"])
def test_nothing_imports_the_insides_of_a_front_end(front_end):
    outside = {name: tree for name, tree in TREES.items() if part_of(name) != front_end}
    assert [
        name for name, tree in outside.items() if any(m.startswith(f"{front_end}.") for m in imports(tree))
    ] == []


def test_one_module_makes_steps_and_findings():
    makers = {name for name, call in in_core(ast.Call) if getattr(call.func, "id", "") in ("Step", "Finding")}
    assert makers == {"engine.results"}


def test_no_decision_compares_a_sentence():
    sentences = [
        (name, side.value)
        for name, comparison in in_core(ast.Compare)
        for side in (comparison.left, *comparison.comparators)
        if isinstance(side, ast.Constant) and " " in str(side.value)
    ]
    assert sentences == []


def test_each_class_of_the_core_says_what_it_is():
    assert [(name, node.name) for name, node in in_core(ast.ClassDef) if not ast.get_docstring(node)] == []
