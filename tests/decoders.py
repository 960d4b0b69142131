"""Small models that are fed their own outputs, and converters with faults that only a later call shows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper
from planting import on_onnxruntime
from support import parse

from onnxdbg.targets import ORT

WIDTH, WORDS = 8, 50
PROMPT = {
    "input_ids": np.array([[3, 7]]),
    "attention_mask": np.ones((1, 2), np.int64),
    "position_ids": np.array([[0, 1]]),
    "past_key_values.0.key": np.zeros((1, 0, WIDTH), np.float32),
}
START = {"x": np.full(4, 0.3, np.float32), "state": np.full(4, 512, np.float32)}


def decoder():
    """One head of attention over a cache, with the names of a Hugging Face export."""
    model = parse(f"""decoder (
        int64[1, new] input_ids, int64[1, total] attention_mask, int64[1, new] position_ids,
        float[1, past, {WIDTH}] "past_key_values.0.key"
    ) => (float[1, new, {WORDS}] logits, float[1, total, {WIDTH}] "present.0.key") {{
        ["embed"] word = Gather(words, input_ids)
        ["place"] place = Gather(places, position_ids)
        ["add"] h = Add(word, place)
        ["append"] "present.0.key" = Concat<axis=1>("past_key_values.0.key", h)
        ["turn"] keys = Transpose<perm=[0, 2, 1]>("present.0.key")
        ["score"] scores = MatMul(h, keys)
        ["cast"] mask = Cast<to=1>(attention_mask)
        ["mask"] masked = Mul(scores, mask)
        ["squash"] squashed = LeakyRelu<alpha=0.3>(masked)
        ["softmax"] weights = Softmax(squashed)
        ["mix"] mixed = MatMul(weights, "present.0.key")
        ["head"] logits = MatMul(mixed, head)
    }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"words": (WORDS, WIDTH), "places": (64, WIDTH), "head": (WIDTH, WORDS)}.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model


def running_sum():
    """From START, a sum in float16 moves in steps of 0.5 where 0.3 is added."""
    return parse("""sum (float[4] x, float[4] state) => (float[4] y, float[4] new_state) {
        ["add"] new_state = Add(x, state)
        ["root"] y = Sqrt(new_state)
    }""")


def generate(run, calls):
    """The tokens of a plain generation loop around `run(feeds) -> (logits, cache)`."""
    feeds, tokens = dict(PROMPT), []
    for _ in range(calls):
        logits, cache = run(feeds)
        tokens.append(int(logits[0, -1].argmax()))
        length = cache.shape[1]
        values = np.array([tokens[-1:]]), np.ones((1, length + 1), np.int64), np.array([[length]]), cache
        feeds = dict(zip(PROMPT, values, strict=True))
    return tokens


@dataclass
class WrongFrom:
    """onnxruntime, but for a LeakyRelu that loses its alpha once its last axis has this length."""

    length: int

    def __call__(self, model, feeds):
        for at, node in reversed(list(enumerate(model.graph.node))):
            if node.op_type == "LeakyRelu":
                x, y = node.input[0], node.output[0]
                node.output[0] = f"{y}_right"
                for more in [
                    helper.make_node("Where", [f"{y}_long", f"{y}_wrong", f"{y}_right"], [y]),
                    helper.make_node("GreaterOrEqual", [f"{y}_size", f"{y}_from"], [f"{y}_long"]),
                    helper.make_node("Constant", [], [f"{y}_from"], value_int=self.length),
                    helper.make_node("Shape", [x], [f"{y}_size"], start=-1),
                    helper.make_node("Relu", [x], [f"{y}_wrong"]),
                ]:
                    model.graph.node.insert(at + 1, more)
        return on_onnxruntime(model, feeds)


class Counting(ORT):
    """onnxruntime, which adds a byte to a file with each conversion."""

    def __init__(self, tally: Path, **options):
        super().__init__(**options)
        self.tally = tally

    def convert(self, job):
        with self.tally.open("ab") as file:
            file.write(b".")
        return super().convert(job)
