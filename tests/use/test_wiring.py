"""What `feedback=True` makes of the inputs and outputs of the usual exports."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxdbg import OnnxdbgError
from onnxdbg.inputs.feedback import read_feedback

CACHE, LOGITS = ["b", 2, "past", 4], {"logits": ["b", "new", 9]}


def wiring(inputs, outputs, feedback=True):
    """Both are shapes by name. A tuple is the shape of integers."""

    def values(shapes):
        types = {tuple: TensorProto.INT64, list: TensorProto.FLOAT}
        return [helper.make_tensor_value_info(name, types[type(dims)], dims) for name, dims in shapes.items()]

    return read_feedback(feedback, helper.make_graph([], "g", values(inputs), values(outputs)))


def scores(*best):
    return np.eye(9, dtype="f")[list(best)][:, None]


@pytest.mark.parametrize(
    "pairs",
    [
        {"stateN": "state"},
        {"hn": "h", "cn": "c"},
        {"h_out": "h_in"},
        {"new_cache_0": "cache_0", "new_cache_1": "cache_1"},
        {"present_key_0": "past_key_0", "present_value_0": "past_value_0"},
    ],
)
def test_a_state_is_paired_and_the_signal_is_not(pairs):
    inputs, outputs = (
        dict.fromkeys(["audio_in", *pairs.values()], CACHE),
        dict.fromkeys(["audio_out", *pairs], CACHE),
    )
    assert wiring(inputs, outputs).pairs == pairs


def test_a_cross_attention_cache_stays_and_so_does_the_encoders_mask():
    inputs = {"input_ids": ("b", "new"), "encoder_attention_mask": ("b", "source")}
    inputs |= {f"past_key_values.0.{side}.key": CACHE for side in ("decoder", "encoder")}
    found = wiring(inputs, LOGITS | {"present.0.decoder.key": CACHE})
    given = {"input_ids": np.zeros((2, 1), int), "past_key_values.0.decoder.key": np.zeros((2, 2, 3, 4))}
    step = found.advance(given, {"logits": scores(5, 7), "present.0.decoder.key": np.zeros((2, 2, 4, 4))})
    assert step.carried == {"past_key_values.0.decoder.key": "present.0.decoder.key"}
    assert {name: value.tolist() for name, value in step.shared.items()} == {"input_ids": [[5], [7]]}


def test_without_a_cache_the_token_is_appended():
    found = wiring({"input_ids": ("b", "n"), "attention_mask": ("b", "n")}, LOGITS)
    step = found.advance(
        {"input_ids": np.array([[1, 2]]), "attention_mask": np.array([[0, 1]])}, {"logits": scores(5)}
    )
    assert [value.tolist() for value in step.shared.values()] == [[[1, 2, 5]], [[0, 1, 1]]]


def test_a_prefix_stands_for_all_layers():
    inputs, outputs = ({f"{name}.{layer}": CACHE for layer in range(2)} for name in ("a", "b"))
    assert wiring(inputs, outputs, {"b": "a"}).pairs == {"b.0": "a.0", "b.1": "a.1"}


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ({"x": CACHE}, {"y": CACHE}, "which outputs feed"),
        ({"state": CACHE}, {"a": CACHE, "b": CACHE}, "next 'state'"),
        ({"inputs_embeds": CACHE, "past": CACHE}, LOGITS | {"present": CACHE}, "next 'inputs_embeds'"),
        (
            {"input_ids": (1, 1), "seqlens_k": (1,), "past": CACHE},
            LOGITS | {"present": CACHE},
            "next 'seqlens_k'",
        ),
    ],
)
def test_where_it_is_unsure_it_asks_for_a_mapping(inputs, outputs, words):
    with pytest.raises(OnnxdbgError, match=rf"{words}.*Say which output feeds which input"):
        wiring(inputs, outputs)
