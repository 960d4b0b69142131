import numpy as np
import pytest

import onnxdbg


def with_outlier(block):
    def spike(weights):
        weights[0, 0] = 25
        return weights

    # The Tanh saturates on the spike, which leaves the coarse scale to all other weights.
    block.edit(block.model, "wu", spike)
    return block


def test_excluding_the_costliest_site_gains_what_was_foretold(block):
    report = with_outlier(block).diff(block.dynamic())
    first = report.sites[0]
    assert report.status == "match"
    assert report.exclusions(1) == ["up"] and first.snr_db == min(site.snr_db for site in report.sites)
    assert any("Most of the loss comes from one site" in note for note in report.notes)
    again = block.diff(block.dynamic(nodes_to_exclude=report.exclusions(1)))
    assert again.outputs[0].error == pytest.approx(first.remaining, rel=0.2)
    assert report.sites[-1].remaining == pytest.approx(0, abs=1e-6)


def test_a_cost_is_the_error_of_quantizing_that_site_alone(block):
    report = block.diff(block.dynamic())
    assert any("No single site" in note for note in report.notes)
    for site in report.sites[:2]:
        alone = block.diff(block.dynamic(nodes_to_quantize=site.nodes))
        assert alone.outputs[0].error == pytest.approx(site.cost, rel=1e-3)


def test_the_exclusions_suit_the_half_precision_converter(block):
    blocked = block.diff(block.half()).exclusions(3)
    report = block.diff(block.half(node_block_list=blocked))
    assert report.status == "match" and len(blocked) == 3


def test_the_users_metric_ranks_the_sites(block):
    def likeness(expected, actual):
        return 1 - np.abs(expected["y"][0, 0] - actual["y"][0, 0]).mean()

    report = block.diff(block.dynamic(), metric=likeness)
    alone = block.diff(block.dynamic(nodes_to_quantize=report.sites[0].nodes)).outputs[0]
    assert report.sites[0].cost == pytest.approx(
        1 - likeness({"y": alone.expected}, {"y": alone.actual}), rel=1e-2
    )


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda e, a: e["logits"], "KeyError.*outputs 'y'"),
        (lambda e, a: e["y"], "one number"),
        ("l2", "function"),
    ],
)
def test_a_bad_metric_is_refused(block, metric, message):
    with pytest.raises(onnxdbg.OnnxdbgError, match=message):
        block.diff(block.dynamic(), metric=metric)
