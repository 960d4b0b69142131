"""Faults planted at random places in random graphs are named exactly."""

import random

import pytest
from onnx import helper
from planting import Planted, X, blamed, chain, model_of

import onnxdbg

UNARY, BINARY = ("Tanh", "Sin", "Neg", "Sigmoid", "Softsign", "Atan"), ("Add", "Sub", "Mul")
KINDS = ("dtype", "shape", "values", "nonfinite", "error", "crash", "fusion")


def random_graph(rng):
    nodes, tensors = [], ["x"]
    for at in range(rng.randint(8, 30)):
        op = rng.choice(UNARY + BINARY)
        # Two different operands, so that no Sub(t, t) makes all before it irrelevant.
        inputs = rng.sample(tensors[-4:], 2) if op in BINARY and at else [rng.choice(tensors[-2:])]
        nodes.append(helper.make_node(op if at else "Tanh", inputs, [f"t{at}"], name=f"n{at}"))
        tensors.append(f"t{at}")
    used = {name for node in nodes for name in node.input}
    return model_of(nodes, [name for name in tensors if name not in used])


def plant(rng, model):
    nodes = list(model.graph.node)
    readers = {node.output[0]: [other for other in nodes if node.output[0] in other.input] for node in nodes}
    faults, expected, free = {}, [], {node.name for node in nodes}
    for kind in rng.choices(KINDS, k=rng.randint(1, 3)):
        if kind == "fusion":
            pairs = [
                (node.name, readers[node.output[0]][0].name)
                for node in nodes
                if len(readers[node.output[0]]) == 1
            ]
            names = rng.choice([pair for pair in pairs if free.issuperset(pair)] or [()])
            if names:
                faults[names[1]] = ("fusion", names[0])
                expected.append(("values", list(names)))
        else:
            names = [rng.choice(sorted(free))]
            faults[names[0]] = kind
            expected.append((kind, names))
        free.difference_update(names)
    return faults, sorted(expected, key=lambda fault: int(fault[1][0][1:]))


@pytest.mark.parametrize("seed", range(16))
def test_names_exactly_the_planted_faults(seed):
    rng = random.Random(seed)
    model = random_graph(rng)
    assert onnxdbg.diff(model, X, Planted()).status == "match"
    faults, expected = plant(rng, model)
    report = onnxdbg.diff(model, X, Planted(faults))
    assert blamed(report) == expected
    assert report.coverage == 1


@pytest.mark.parametrize("fault", ["values", "error", ("fusion", "n39")])
def test_conversions_grow_as_the_logarithm_of_the_size(tmp_path, fault):
    counts = []
    for length in (64, 1024):
        tally = tmp_path / str(length)
        report = onnxdbg.diff(chain(length, ("Sin", "Neg")), X, Planted({"n40": fault}, tally))
        assert [finding.nodes[-1] for finding in report.findings] == ["n40"]
        counts.append(tally.stat().st_size)
    assert counts[1] <= counts[0] + 8


@pytest.mark.parametrize("kind", ["values", "dtype", "error"])
def test_a_repeat_costs_at_most_one_more_conversion(tmp_path, kind):
    model, names = chain(48), [f"n{at}" for at in range(2, 48, 4)]
    onnxdbg.diff(model, X, Planted({names[6]: kind}, tmp_path / "once"))
    report = onnxdbg.diff(model, X, Planted(dict.fromkeys(names, kind), tmp_path / "twelve"))
    assert blamed(report) == [(kind, [name]) for name in names]
    assert (tmp_path / "twelve").stat().st_size <= (tmp_path / "once").stat().st_size + 12
    assert "1 fault at 12 places" in str(report)


def test_a_correct_model_takes_two_conversions(tmp_path):
    assert onnxdbg.diff(chain(20), X, Planted({}, tmp_path / "tally")).ok
    assert (tmp_path / "tally").stat().st_size == 2
