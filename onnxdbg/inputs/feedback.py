"""`feedback=`: how the inputs of one call of a model follow from the call before."""

from __future__ import annotations

import re
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import count, some
from onnxdbg.inputs.signature import Input, dims_of, fit_value, is_called, is_float, signature
from onnxdbg.inputs.sizes import ENCODER_NAMES

Arrays = Mapping[str, Any]

ASK = (
    'Say which output feeds which input, as in feedback={"new_state": "state"} (--feedback new_state=state), '
    "or give a function (inputs, outputs) -> next inputs."
)
# Words that say when a value holds or which way it goes, and not what it is.
_TIME_WORDS = {
    "past",
    "present",
    "prev",
    "previous",
    "last",
    "old",
    "new",
    "next",
    "updated",
    "initial",
    "final",
}
_PORT_WORDS = {"in", "input", "out", "output"}
_STATE_NAMES = r"past|prev(ious)?|cache[ds]?|kv|state|states|hidden|memory|mems?|[hc][nx]?"
_NEEDS_A_PARTNER = r"past|prev(ious)?|cache[ds]?|kv|state"
_TOKEN_NAMES = r"(decoder_)?(input_)?(ids?|token_ids?|tokens?)"
_POSITION_NAMES = r"(decoder_)?(position_ids?|positions?|cache_position|input_pos|pos)"
_COUNTER_NAMES = r"seqlens?|lens?|lengths?|offset|step|index|pos"
_BRANCH = "use_cache_branch"  # of a decoder that Optimum has merged


@dataclass
class Next:
    """The inputs that change for the next call, by where the target gets them from."""

    shared: dict[str, Any] = field(default_factory=dict)  # both sides get the reference's value
    carried: dict[str, str] = field(default_factory=dict)  # input -> the side's own output
    derived: dict[str, Any] = field(default_factory=dict)  # the user's function computes them for each side
    sources: Sequence[str] = ()  # the outputs that it reads to do so


@dataclass(frozen=True)
class Wiring:
    """Outputs that become inputs, and the inputs of a decoder that move on with each token."""

    pairs: Mapping[str, str]  # output -> input
    logits: str | None = None
    tokens: Input | None = None
    masks: Sequence[str] = ()
    positions: Sequence[str] = ()
    per_token: Sequence[str] = ()  # others with a column for each new token, such as token_type_ids
    staying: Sequence[str] = ()  # a cross-attention cache

    @property
    def token_output(self) -> str | None:
        """Where the model picks the token itself."""
        return next(
            (out for out, name in self.pairs.items() if self.tokens and name == self.tokens.name), None
        )

    def advance(self, inputs: Arrays, outputs: Arrays) -> Next:
        step, grown = Next(), 0
        uses_cache = _BRANCH in inputs and bool(inputs[_BRANCH].all())
        for output, name in self.pairs.items():
            if output == self.token_output or (uses_cache and name in self.staying):
                continue
            step.carried[name] = output
            after, before = (getattr(value, "shape", ()) for value in (outputs[output], inputs.get(name)))
            if name not in self.staying:
                grown = max([grown, *(new - old for new, old in zip(after, before, strict=False))])
        if _BRANCH in inputs:
            step.shared[_BRANCH] = np.ones_like(inputs[_BRANCH])
        appends = not step.carried  # with no cache, each call gets all the tokens so far

        def put(name: str, new: np.ndarray) -> None:
            new = new.astype(inputs[name].dtype)
            step.shared[name] = np.concatenate([inputs[name], new], -1) if appends else new

        if self.tokens:
            put(self.tokens.name, self.picked(outputs).reshape(_one_column(inputs[self.tokens.name])))
            grown = int(bool(grown or appends))
        for name in self.positions:
            old = inputs[name]
            if self.tokens and old.ndim:
                put(name, old[..., -1:] + 1)
            else:
                step.shared[name] = np.asarray(old + (old.shape[-1] if old.ndim else 1))
        for name in self.per_token:
            put(name, inputs[name][..., -1:])
        for name in self.masks if grown else ():
            step.shared[name] = np.pad(inputs[name], [(0, 0), (0, grown)], constant_values=1)
        return step

    def picked(self, outputs: Arrays) -> np.ndarray:
        """The next token of each sequence."""
        if self.token_output:
            tokens = outputs[self.token_output]
            return np.asarray(tokens[..., -1] if tokens.ndim > 1 else tokens).reshape(-1)
        return np.asarray(last_logits(outputs[str(self.logits)]).argmax(-1))

    def describe(self) -> str:
        parts = []
        if pairs := [f"{output} feeds {name}" for output, name in self.pairs.items()]:
            parts.append(some(pairs, 2))
        if self.tokens and not self.token_output:
            verb = "is the next" if self.pairs else "is appended to"
            parts.append(f"the reference's best token in {self.logits} {verb} {self.tokens.name}")
        parts += [f"{name} grows" for name in self.masks] + [f"{name} counts on" for name in self.positions]
        if self.staying:
            parts.append(f"the cross-attention cache ({count(len(self.staying), 'input')}) stays")
        return "; ".join(parts)


@dataclass(frozen=True)
class UserFunction:
    """A function `(inputs, outputs) -> next inputs or None`."""

    function: Callable[[dict[str, Any], Arrays], Any]
    declared: Mapping[str, Input]
    logits: str | None
    token_output = None

    def advance(self, inputs: Arrays, outputs: Arrays) -> Next | None:
        """The function is called for the target too only where it computes a state from the outputs."""
        given, read = self._call(inputs, outputs)
        if given is None:
            return None
        step = Next()
        for name, value in given.items():
            source = next((out for out in read if _is_same(value, outputs[out])), None)
            if source and not _is_index(value):
                step.carried[name] = source
            elif not _is_same(value, inputs.get(name)) or source:
                step.shared[name] = value
        step.sources = [out for out in read if out not in step.carried.values() and out != self.logits]
        if step.sources:
            step.derived = {name: value for name, value in given.items() if not _is_index(value)}
            step.derived = {name: value for name, value in step.derived.items() if name not in step.carried}
            step.shared = {name: value for name, value in step.shared.items() if name not in step.derived}
        return step

    def derive(self, inputs: Arrays, outputs: Arrays) -> dict[str, Any]:
        return self._call(inputs, outputs)[0] or {}

    def check_repeatable(self, inputs: Arrays, outputs: Arrays, step: Next) -> None:
        again = self.derive(inputs, outputs)
        if changed := [name for name, value in step.derived.items() if not _is_same(value, again.get(name))]:
            raise OnnxdbgError(
                f"The feedback function computes inputs from the output {step.sources[0]!r}, so it is called for "
                f"each side. But given the same arguments twice, it returned another {changed[0]!r}. "
                "Give inputs that change from call to call as a list of samples, and only the state in the function."
            )

    def picked(self, outputs: Arrays) -> np.ndarray:
        return np.asarray(last_logits(outputs[str(self.logits)]).argmax(-1))

    def describe(self) -> str:
        return "your function gives each call's inputs"

    def _call(self, inputs: Arrays, outputs: Arrays) -> tuple[dict[str, Any] | None, list[str]]:
        watched = _Watched({name: _copy(value) for name, value in outputs.items()})
        try:
            given = self.function({name: _copy(value) for name, value in inputs.items()}, watched)
        except Exception as error:
            raise OnnxdbgError(
                f"The feedback function raised {type(error).__name__}: {error}. It gets two dicts, with the inputs "
                f"{some(list(inputs), 8)} and the outputs {some(list(outputs), 8)}."
            ) from error
        if given is None:
            return None, []
        if not isinstance(given, Mapping):
            raise OnnxdbgError(
                f"The feedback function must return a dict of the next inputs, or None to stop, not {given!r:.60}."
            )
        if unknown := [repr(name) for name in given if name not in self.declared]:
            raise OnnxdbgError(
                f"The feedback function returned {some(unknown)}, but the model takes {some(list(self.declared), 8)}."
            )
        return {n: fit_value(value, self.declared[n], []) for n, value in given.items()}, list(watched.read)


Feedback = Wiring | UserFunction


class _Watched(UserDict[str, Any]):
    """Remembers which items were read."""

    def __init__(self, values: Arrays) -> None:
        super().__init__(values)
        self.read: dict[str, None] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        self.read[name] = None
        return value


def read_feedback(feedback: Any, graph: onnx.GraphProto) -> Feedback:
    """`feedback` is True, `{output: input}` or a function."""
    inputs = {value.name: value for value in signature(graph)}
    outputs = {value.name: value for value in graph.output}
    if callable(feedback):
        named = [name for name in outputs if "logits" in name.lower()]
        has_tokens = _token_input(inputs.values()) is not None
        return UserFunction(feedback, inputs, named[0] if len(named) == 1 and has_tokens else None)
    pairs = _guess_pairs(inputs, outputs) if feedback is True else _given_pairs(feedback, inputs, outputs)
    wiring = _with_tokens(pairs, inputs, outputs)
    if feedback is True:
        _refuse_if_unsure(wiring, inputs, outputs)
    return wiring


def last_logits(logits: np.ndarray) -> np.ndarray:
    """A row for each sequence, of its last position."""
    last = logits[..., -1, :] if logits.ndim > 2 else logits
    return last.reshape(-1, logits.shape[-1]).astype(np.float64)


def _given_pairs(
    feedback: Any, inputs: Mapping[str, Input], outputs: Mapping[str, onnx.ValueInfoProto]
) -> dict[str, str]:
    """A pair that is no whole name stands for all that start so, as `present=past_key_values` does."""
    is_mapping = isinstance(feedback, Mapping) and all(
        isinstance(n, str) for p in feedback.items() for n in p
    )
    if not is_mapping or not feedback:
        raise OnnxdbgError(f"feedback is True, a dict of names or a function, not {feedback!r:.60}. {ASK}")
    pairs: dict[str, str] = {}
    for output, name in feedback.items():
        if output in outputs and name in inputs:
            pairs[output] = name
            continue
        alike = {out: name + out.removeprefix(output) for out in outputs if out.startswith(output)}
        starting = [value for other, value in inputs.items() if other.startswith(name)]
        found = {out: other for out, other in alike.items() if other in inputs}
        found = found or _pair_by_stem(starting, [outputs[out] for out in alike])
        if not (found and output and name):
            raise OnnxdbgError(
                f"feedback leads from the output {output!r} to the input {name!r}, but the model gives "
                f"{some(list(outputs), 6)} and takes {some(list(inputs), 6)}. Name the output first."
            )
        pairs |= found
    if twice := [name for name in inputs if list(pairs.values()).count(name) > 1]:
        raise OnnxdbgError(f"feedback leads two outputs to the input {twice[0]!r}. Keep one of them.")
    return pairs


def _guess_pairs(inputs: Mapping[str, Input], outputs: Mapping[str, onnx.ValueInfoProto]) -> dict[str, str]:
    def is_state(value: Input) -> bool:
        return is_called(value, _STATE_NAMES)

    pairs = _pair_by_stem(inputs.values(), outputs.values())
    # "audio_in" and "audio_out" are alike too, so one of the two names must speak of state or of time.
    return {
        output: name
        for output, name in pairs.items()
        if is_state(inputs[name]) or not _TIME_WORDS.isdisjoint([*_words(name), *_words(output)])
    }


def _pair_by_stem(inputs: Iterable[Input], outputs: Iterable[onnx.ValueInfoProto]) -> dict[str, str]:
    """Those whose names and types leave no choice."""
    by_stem: dict[tuple[str, ...], list[Input]] = {}
    for value in inputs:
        by_stem.setdefault(_stem(value.name), []).append(value)
    candidates = {
        output.name: [value.name for value in by_stem.get(_stem(output.name), ()) if _fits(output, value)]
        for output in outputs
    }
    claimed = [name for names in candidates.values() for name in names]
    return {
        out: names[0] for out, names in candidates.items() if len(names) == 1 and claimed.count(names[0]) == 1
    }


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _stem(name: str) -> tuple[str, ...]:
    """`past_key_values.0.key` and `present.0.key` have the same, and so have `state` and `stateN`, or `h0` and `hn`."""
    if short := re.fullmatch(r"([hc])_?[0nx]?", name.lower()):
        return (short[1],)
    words = _words(re.sub(r"key_values?(?![a-z])", "", name))
    kept = [word for word in words if word not in _TIME_WORDS and word not in _PORT_WORDS and word != "n"]
    # A bare "input" and "output" have nothing in common.
    return tuple(kept) if kept or not _TIME_WORDS.isdisjoint(words) else (name,)


def _fits(output: onnx.ValueInfoProto, value: Input) -> bool:
    tensor = output.type.tensor_type
    if tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) != value.dtype:
        return False
    dims = dims_of(tensor)
    return dims is None or value.dims is None or len(dims) == len(value.dims)


def _token_input(inputs: Iterable[Input]) -> Input | None:
    """Where there is an encoder's too, the decoder's."""
    found = [v for v in inputs if v.dtype.kind == "i" and re.fullmatch(_TOKEN_NAMES, v.name.lower())]
    found = [value for value in found if is_called(value, "decoder")] or found
    return found[0] if len(found) == 1 else None


def _with_tokens(
    pairs: dict[str, str], inputs: Mapping[str, Input], outputs: Mapping[str, onnx.ValueInfoProto]
) -> Wiring:
    """A pair that leads from floats to integers gives the next token. Without one, the names tell."""
    floats = [name for name, value in outputs.items() if _is_float(value)]
    given = next(
        ((out, name) for out, name in pairs.items() if out in floats and inputs[name].dtype.kind == "i"), None
    )
    pairs = {out: name for out, name in pairs.items() if (out, name) != given}
    free = [name for name in floats if name not in pairs]
    named = [name for name in free if "logits" in name.lower()] or free
    logits = given[0] if given else named[0] if len(named) == 1 else None
    tokens = inputs[given[1]] if given else _token_input(inputs.values())
    if tokens is None or (logits is None and tokens.name not in pairs.values()):
        tokens = logits = None
    rest = [value for name, value in inputs.items() if name not in pairs.values() and not value.has_default]
    staying = [
        v.name for v in inputs.values() if is_called(v, ENCODER_NAMES) and is_called(v, "past|cache[ds]?")
    ]
    own = [value for value in rest if not is_called(value, ENCODER_NAMES)]
    if tokens and is_called(tokens, "decoder"):
        own = [value for value in own if is_called(value, "decoder|cache")]
    masks = [v.name for v in own if is_called(v, "masks?") and len(v.dims or ()) == 2 and _has_open_end(v)]
    integers = [value for value in own if value.dtype.kind == "i"]
    return Wiring(
        pairs,
        logits,
        tokens,
        masks,
        positions=[value.name for value in integers if re.fullmatch(_POSITION_NAMES, value.name.lower())],
        per_token=[value.name for value in integers if tokens and is_called(value, "token_type_ids")],
        staying=staying,
    )


def _refuse_if_unsure(
    wiring: Wiring, inputs: Mapping[str, Input], outputs: Mapping[str, onnx.ValueInfoProto]
) -> None:
    wired = {*wiring.pairs.values(), *wiring.masks, *wiring.positions, *wiring.staying, _BRANCH}
    rest = [v for n, v in inputs.items() if n not in wired and not v.has_default and v is not wiring.tokens]
    rest = [value for value in rest if not is_called(value, ENCODER_NAMES)]
    unsure = [value for value in rest if is_called(value, _NEEDS_A_PARTNER)]
    if wiring.tokens or any("logits" in name.lower() for name in outputs):
        unsure += [value for value in rest if is_called(value, "embeds?|embeddings?|ids?|tokens?")]
        unsure += [value for value in rest if value.dtype.kind == "i" and is_called(value, _COUNTER_NAMES)]
        # Beside the decoder's own tokens, a plain mask and plain tokens are the encoder's.
        unsure += [value for value in rest if is_called(value, "masks?")]
        if wiring.tokens and is_called(wiring.tokens, "decoder"):
            unsure = [value for value in unsure if value.name not in ("input_ids", "attention_mask")]
    if wiring.tokens and not wiring.pairs and not _has_open_end(wiring.tokens):
        unsure.append(wiring.tokens)
    if unsure := [value for value in dict.fromkeys(unsure) if value.name not in wiring.per_token]:
        what = f"what the next {some([repr(value.name) for value in unsure])} should be"
    elif not wiring.pairs and not wiring.tokens:
        what = f"which outputs feed the inputs {some(list(inputs), 6)}"
    else:
        return
    raise OnnxdbgError(f"feedback=True cannot tell {what}. The model gives {some(list(outputs), 6)}. {ASK}")


def _has_open_end(value: Input) -> bool:
    return value.dims is None or bool(value.dims and not isinstance(value.dims[-1], int))


def _is_float(output: onnx.ValueInfoProto) -> bool:
    code = output.type.tensor_type.elem_type
    return bool(code) and is_float(onnx.helper.tensor_dtype_to_np_dtype(code))


def _is_index(value: Any) -> bool:
    """As tokens, positions and masks are. Narrower integers hold a quantized state."""
    return isinstance(value, np.ndarray) and value.dtype.name in ("int32", "int64", "bool")


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):
        return first is second
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()


def _copy(value: Any) -> Any:
    """A function may well change its arguments in place."""
    return (
        [item.copy() for item in value]
        if isinstance(value, list)
        else None
        if value is None
        else value.copy()
    )


def _one_column(tokens: np.ndarray) -> tuple[int, ...]:
    return (*tokens.shape[:-1], 1) if tokens.ndim > 1 else (-1,) * tokens.ndim
