"""What a comparison found, as frozen data.

A field's name is its key in `to_dict()` and in a saved report, unless `saved_as` gives another. The keys are
format 1, so a field that is renamed keeps its old key.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.status import Status, Verdict, decide_status

Shape = tuple[int, ...]


def saved_as(key: str | None) -> dict[str, str | None]:
    """A field's metadata. A key with a leading underscore is left out of `to_dict()`, and None is never written."""
    return {"key": key}


def saved_keys(record: Any) -> dict[str, str]:
    """The attribute for each key of a dataclass."""
    return {key: one.name for one in fields(record) if (key := one.metadata.get("key", one.name))}


class Source(Protocol):
    """A value kept outside memory: an array, a list of arrays (a sequence) or None (an empty optional)."""

    def read(self) -> Any: ...


@dataclass(frozen=True)
class Difference:
    """How far two values of one dtype and shape are apart."""

    l2: float = 0.0  # relative, without non-finite and mask values
    peak: float = 0.0  # largest difference over largest value
    unequal: int = 0  # elements that differ, in a type that is compared exactly
    nonfinite: int = 0  # elements where NaN or an infinity is on one side only


@dataclass(frozen=True)
class Limit:
    """The most that rounding adds to a float tensor in one node."""

    l2: float
    peak: float
    masks: bool = True  # whether very negative values may be an attention mask

    def allows(self, difference: Difference | None) -> bool:
        if difference is None or difference.unequal or difference.nonfinite:
            return False
        return difference.l2 <= self.l2 and difference.peak <= self.peak


@dataclass(frozen=True)
class Statistics:
    """The values of one tensor in a trace. The range and the mean leave out all that is counted here."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan: int = 0
    infinite: int = 0
    masked: int = 0  # finite mask values, such as -10000


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value on both sides. What was not measured or kept is None.

    A dtype is numpy's name for it, or "string", "sequence(float32)" or "none". A sequence's shape is its length.
    """

    name: str
    expected_dtype: str | None = None
    actual_dtype: str | None = None
    expected_shape: Shape | None = None
    actual_shape: Shape | None = None
    error: float | None = None
    own_error: float | None = None
    run: str | None = None  # "untouched", "exposed" or "isolated"
    expected_source: Source | None = field(default=None, repr=False, metadata=saved_as("_expected"))
    actual_source: Source | None = field(default=None, repr=False, metadata=saved_as("_actual"))
    # Between `expected` and `actual`.
    difference: Difference | None = field(default=None, repr=False, metadata=saved_as("_difference"))
    limit: Limit | None = field(default=None, repr=False, metadata=saved_as("_limit"))
    statistics: Statistics | None = field(default=None, repr=False)  # only in a trace

    @property
    def expected(self) -> Any:
        """The reference's value, read on demand."""
        return None if self.expected_source is None else self.expected_source.read()

    @property
    def actual(self) -> Any:
        """The target's value in `run`, read on demand."""
        return None if self.actual_source is None else self.actual_source.read()


@dataclass(frozen=True)
class SourceLine:
    """Where a node came from, by the exporter's metadata. What that does not tell is None."""

    module: str | None  # as in `named_modules()`, so "" for the outermost
    file: str | None  # never absolute: the path inside an installed package, else the file's name
    line: int | None
    code: str | None

    def __str__(self) -> str:
        """Such as `module head.norm, model.py:12: return x / length`."""
        place = [f"module {self.module}"] if self.module else []
        place += [f"{self.file}:{self.line}"] if self.file else []
        return ", ".join(place or ["the outermost module"]) + (f": {self.code}" if self.code else "")


@dataclass(frozen=True)
class Cause:
    """The part of a converter that an experiment showed to be at fault."""

    stage: str  # "import", "optimize", "compile" or "pipeline"; docs/causes.md has an export's
    names: list[str]  # of rules, passes or functions
    file: str | None = None  # never absolute
    line: int | None = None
    # The experiment, in a sentence.
    evidence: str = field(default="", repr=False, compare=False, metadata=saved_as("_evidence"))

    def __str__(self) -> str:
        """Such as `DivMulFusion (optimize). The fault is gone when onnxruntime runs without it.`"""
        place = f", {self.file}:{self.line}" if self.file else ""
        return f"{' + '.join(self.names)} ({self.stage}{place}). {self.evidence}".strip()


@dataclass(frozen=True, eq=False)
class Step:
    """One node. Inside a subgraph its name is `parent/attribute/name`, inside a function `caller/name`."""

    node: str
    op_type: str
    verdict: Verdict = "unchecked"
    reason: str = ""
    outputs: list[Tensor] = field(default_factory=list)
    placement: str | None = None
    lowered: str | None = field(default=None, repr=False)
    inputs: list[str] = field(default_factory=list, repr=False)  # tensor names; "" where one is omitted
    attributes: dict[str, str] = field(default_factory=dict, repr=False)  # as short text
    iteration: int | None = field(default=None, repr=False)  # of the enclosing Loop or Scan
    replaced_by: list[str] = field(default_factory=list, repr=False)  # nodes of the `converted` model
    source: SourceLine | None = field(default=None, repr=False, kw_only=True)
    # False in a branch that was not taken.
    ran: bool = field(default=True, repr=False, metadata=saved_as("_ran"))
    # The user's own run left it to the CPU.
    fallback: bool = field(default=False, repr=False, metadata=saved_as("_fallback"))
    # Inputs that neither a step made nor the user fed: a body's arguments in `iteration`, and a trace's weights.
    operands: list[Tensor] = field(default_factory=list, repr=False, metadata=saved_as("_operands"))


@dataclass(frozen=True, eq=False)
class Case:
    """The smallest graph that showed a fault, with all that is needed to show it again elsewhere."""

    model: bytes  # a ModelProto that holds its own weights
    inputs: dict[str, Source]  # in the order of the graph's inputs
    expected: dict[str, Source]  # in the order of the graph's outputs
    code: str  # Python that defines run(model, feeds) on the target, without onnxdbg
    versions: dict[str, str]  # of the target's packages, onnx, numpy and Python
    limit: Limit
    timeout: float
    # Where the target ran. It is not saved, since a file is not trusted to run.
    python: str | None = field(default=None, metadata=saved_as(None))
    converted: bytes | None = None  # what replaced `model`; the target runs this one where it is given
    page: str | None = None  # HTML that shows the fault in a browser, for a target that runs in one


@dataclass(frozen=True, eq=False)
class Finding:
    """One root cause."""

    nodes: list[str]
    op_types: list[str]
    kind: str
    tensor: str | None
    message: str  # a first line that stands alone, then one line for each further fact
    sample: int = 0
    iteration: int | None = field(default=None, repr=False)
    replaced_by: list[str] = field(default_factory=list, repr=False)
    source: SourceLine | None = field(default=None, repr=False, kw_only=True)
    cause: Cause | None = field(default=None, repr=False, kw_only=True)
    # The evidence is against the reference.
    doubtful: bool = field(default=False, repr=False, kw_only=True, metadata=saved_as("_doubtful"))
    # Whether `sample` counts the calls of a loop.
    in_loop: bool = field(default=False, repr=False, kw_only=True, metadata=saved_as("_in_loop"))
    # Equal for repeats of one fault.
    repeat_key: str = field(default="", repr=False, metadata=saved_as("_repeat_key"))
    make_case: Callable[[], Case] | None = field(default=None, repr=False, metadata=saved_as("_case"))
    write_case: Callable[[Finding, Path, bool], Path] | None = field(
        default=None, repr=False, metadata=saved_as(None)
    )

    def reproduce(self, folder: str | PathLike[str], *, allow_large: bool = False) -> Path:
        """Write the smallest graph that shows the fault, a script that runs it and a bug report.

        A case that is large, or most of the model, is refused without `allow_large`.
        """
        if self.make_case is None or self.write_case is None:
            raise OnnxdbgError(f"No minimal case was kept for the {self.kind} finding at {self.nodes}.")
        return self.write_case(self, Path(folder), allow_large)

    def __getstate__(self) -> dict[str, Any]:
        # What makes the case holds the whole search, so a pickle holds the case itself.
        return {**vars(self), "make_case": self.make_case and fixed(replace(self.make_case(), python=None))}

    def __copy__(self) -> Finding:
        return replace(self)


def fixed(case: Case) -> Callable[[], Case]:
    """A `make_case` for a case that is already made. It can be pickled."""
    return partial(replace, case)


@dataclass(frozen=True, eq=False)
class Site:
    """A place where a lossy rewrite loses accuracy."""

    nodes: list[str]  # of the original model
    op_types: list[str]
    tensor: str
    replaced_by: list[str]
    cost: float  # what this site alone costs the final outputs, by the metric
    remaining: float | None = None  # the final error with this site and all costlier ones restored
    snr_db: float | None = None
    clipped: float | None = None  # the share of values outside the range that the rewrite can hold


@dataclass(frozen=True)
class Call:
    """One call under `feedback=`, in which each side has its own state. What was not measured is None."""

    error: float | None = None  # of the outputs that are not fed back, or by the user's metric
    state_error: float | None = None  # of those that are
    expected_token: int | None = None
    actual_token: int | None = None
    margin: float | None = None  # by which the reference's best logit leads its second best


@dataclass(frozen=True)
class TargetInfo:
    """A target or the reference, as a report names it."""

    name: str
    version: str
    precision: str


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The data of a report. `engine.conclude` makes it, and nothing changes it."""

    # Only of a loaded report, which keeps its status even where a later release would decide otherwise.
    saved_status: Status | None = field(default=None, kw_only=True, metadata=saved_as("status"))
    target: TargetInfo
    reference: TargetInfo  # named "onnxruntime" by default
    coverage: float
    findings: list[Finding]
    steps: list[Step]
    outputs: list[Tensor]
    notes: list[str] = field(default_factory=list)
    log: str = ""
    sites: list[Site] = field(default_factory=list)  # of a lossy rewrite, the costliest first
    # Only their expected side is set.
    inputs: list[Tensor] = field(default_factory=list, metadata=saved_as("_inputs"))
    # The ModelProto with unique node names and without its large weights.
    model_graph: bytes = field(default=b"", metadata=saved_as("_graph"))
    converted_graph: bytes | None = field(default=None, metadata=saved_as("_converted_graph"))
    # The final outputs differ, or were never compared, and no step accounts for it.
    unexplained: bool = field(default=False, metadata=saved_as("_unexplained"))
    # Of the model's file without its folder, else of its graph.
    model_name: str = field(default="", metadata=saved_as("_model_name"))
    # One run with nothing to compare; `match` then means "no NaN or infinity is made".
    traced: bool = field(default=False, metadata=saved_as("_traced"))
    out_of_time: bool = field(default=False, metadata=saved_as("_out_of_time"))
    # With no finding: that the final outputs are far apart or not finite, and why.
    outputs_warning: str = field(default="", metadata=saved_as("_outputs_warning"))
    # Of the worst sample. Where it is not known it is None, or NaN under a limit that the user gave.
    final_error: float | None = None
    # The error of each output on each sample, or NaN. There are none where the user's metric judges.
    output_errors: dict[str, list[float]] = field(default_factory=dict)
    max_error: float = math.inf
    max_error_given: bool = False  # by the user, rather than by default
    all_nan: list[str] = field(default_factory=list)  # outputs that prove nothing, being NaN on the reference
    help: list[str] = field(default_factory=list)  # what the adapter had to do for the model to run at all
    changes: list[str] = field(
        default_factory=list
    )  # that loading made, so the target never saw the file as it is
    size_limit: str = ""  # what a match does not say about other sizes, or about some samples' nodes
    sample_errors: list[float | None] = field(default_factory=list)  # the final error of each sample or call
    # The samples behind the steps. The one whose tensors are shown is first.
    searched: list[int] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    sample_outputs: list[list[Tensor]] = field(default_factory=list, metadata=saved_as(None))
    # The user's files, which nothing may overwrite.
    reads: list[str] = field(default_factory=list, metadata=saved_as(None))

    @property
    def status(self) -> Status:
        computed = {tensor.name for step in self.steps for tensor in step.outputs}
        return self.saved_status or decide_status(
            self.findings,
            self.coverage,
            gave_outputs=all(tensor.actual_dtype for tensor in self.outputs if tensor.name in computed),
            unproven=self.unexplained or bool(self.all_nan),
            final_error=self.final_error,
        )

    @property
    def ok(self) -> bool:
        return self.status == "match"

    @property
    def first(self) -> Finding | None:
        return self.findings[0] if self.findings else None
