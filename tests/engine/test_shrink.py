"""What the shrinker promises, on any graph and for any set of nodes that a fault needs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from planting import model_of

from onnxdbg.base.bisection import first_true, least_subset
from onnxdbg.engine.shrink import all_showing, first_showing, grow, grow_upstream
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@st.composite
def graphs_and_faults(draw):
    size = draw(st.integers(1, 40))
    reads = [draw(st.lists(st.integers(-1, at - 1), min_size=1, max_size=2)) for at in range(size)]
    nodes = [
        helper.make_node("Sum", [f"t{p}" if p >= 0 else "x" for p in parents], [f"t{at}"], f"n{at}")
        for at, parents in enumerate(reads)
    ]
    graph = Graph(Model(model_of(nodes, [f"t{size - 1}"])), ["x"])
    return graph, draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=4))


@seeded
@given(st.integers(1, 10**6), st.data())
def test_bisection_finds_the_turn_in_log_n_tries_and_never_tries_the_ends(most, data):
    turn, tried = data.draw(st.integers(1, most)), []
    assert first_true(most, lambda count: tried.append(count) or count >= turn) == turn
    assert len(tried) <= math.ceil(math.log2(most)) and not {0, most} & set(tried)


@seeded
@given(graphs_and_faults())
def test_shrinking_ends_at_just_the_nodes_that_the_fault_needs(drawn):
    graph, needed = drawn
    nodes = range(len(graph))
    prefix = nodes[: first_showing(nodes, needed.issubset)]
    assert grow(graph, prefix[-1], prefix, needed.issubset) == sorted(needed)
    assert least_subset(nodes, needed.issubset) == sorted(needed)
    assert grow(graph, prefix[-1], prefix, lambda some: False) is None


@seeded
@given(graphs_and_faults(), st.integers(0, 99))
def test_the_result_shows_it_and_needs_each_node_even_if_more_nodes_can_hide_it(drawn, seed):
    graph, needed = drawn
    anchor = max(needed)

    def shows(some):
        return needed <= set(some) and (len(some) == len(graph) or hash((seed, *sorted(some))) % 3 > 0)

    group = grow(graph, anchor, range(len(graph)), shows)
    assert anchor in group and shows(group)
    assert not any(shows([other for other in group if other != at]) for at in group if at != anchor)


@seeded
@given(graphs_and_faults())
def test_growing_upstream_gives_a_connected_group_or_none(drawn):
    graph, needed = drawn
    anchor, nodes = max(needed), range(len(graph))
    group = grow_upstream(graph, anchor, nodes, needed.issubset)
    if needed <= set(graph.ancestors(anchor, nodes)):
        assert needed <= set(group) and graph.ancestors(anchor, group) == group
    else:
        assert group is None


def test_growing_upstream_drops_a_node_that_was_needed_only_beside_one_that_went_later():
    reads = [["x"], ["x"], ["x"], ["t0", "t1", "t2"]]
    nodes = [helper.make_node("Sum", names, [f"t{at}"], f"n{at}") for at, names in enumerate(reads)]
    graph = Graph(Model(model_of(nodes, ["t3"])), ["x"])
    assert grow_upstream(graph, 3, range(4), lambda some: 2 in some and (0 in some or 1 not in some)) == [
        2,
        3,
    ]


@seeded
@given(st.lists(st.booleans(), max_size=60))
def test_all_that_show_it_alone_are_found(faulty):
    found = all_showing(range(len(faulty)), lambda some: any(faulty[at] for at in some))
    assert found == [at for at, is_faulty in enumerate(faulty) if is_faulty]
