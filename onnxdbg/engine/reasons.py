"""Why a node has its verdict. Code decides by the Reason, and the sentence is made once, for the Step."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, unique

from onnxdbg.base.status import Verdict


@unique
class Reason(Enum):
    """A verdict and its sentence. Call a member with what the sentence needs, to get a Decision."""

    WITHIN_LIMIT = "match", ""
    ROUNDING_CARRIED = (
        "match",
        "its own error is within the limit; the rest is rounding carried from earlier nodes",
    )
    CHANGED_BY_EXPOSING = "match", "compared through its neighbours, since exposing its output changes it"
    IN_INTEGER_KERNEL = "match", "compared together with the quantization around it, as the target runs it"
    IN_QUANTIZED_GROUP = "match", "compared inside its quantized group"
    IN_FUSED_REGION = "match", "compared inside the fused region {}, whose own error is {:.2g}"
    IN_REGION = "match", "compared inside the region {}{}"
    IN_CONTAINER = "match", "compared as part of {}"
    THROUGH_READERS = "match", "compared through the nodes that read it"

    BY_RULE = "tolerated", "{}"
    SLICE_BOUND = "tolerated", "it only bounds a Slice, for which any very large value means the same"
    RANDOM = "tolerated", "its values are random; later nodes got the reference's draw"
    FLIP = "tolerated", "{} flips on an input within rounding of the boundary"
    ROUNDING_ADDS_UP = "tolerated", "rounding adds up over {}"
    TOLERATED_INSIDE = "tolerated", "inside it, {}"
    ROUNDING_INSIDE = "tolerated", "the rounding inside it explains its error"

    AT_FAULT = "diverged", "{}"
    AT_FAULT_TOGETHER = "diverged", "At fault together with {}. {}"
    IN_FAULTY_REGION = "diverged", "It or one of {} is at fault. {}"

    INPUT_DIFFERS = "inherited", 'right in itself, but its input "{}" differs'
    INPUT_OVERFLOWED = "inherited", 'its input "{}" has overflowed'
    VICTIM = "inherited", "it goes wrong only because of what {} produced"
    DIFFERS_INSIDE = "inherited", "it differs because {} inside it does"
    FAULT_INSIDE = "inherited", "a node inside it is at fault"

    NO_USEFUL_BOUND = (
        "unchecked",
        "{}; that allows so much that it could hide a fault, and no retest was possible",
    )
    RANDOM_INSIDE = (
        "unchecked",
        "it draws random values that cannot be pinned, so only the nodes in it were compared",
    )
    WHOLE_MODEL_ONLY = "unchecked", "the target runs only the whole model"
    NOT_REACHED = "unchecked", "the search ended before it was compared"
    OUT_OF_TIME = "unchecked", "the time budget ran out"
    FELL_BACK = "unchecked", "fell back to the CPU"
    KNOWN_CULPRIT = "unchecked", "at fault on another sample"
    NOT_DUMPED = "unchecked", "no dumped tensor depends on it"
    NOT_REPEATABLE = "unchecked", "it was dumped only after {}, whose result may differ from run to run"
    REGION_TOO_LARGE = (
        "unchecked",
        "rounding may move {} by {:.2g}, which would hide a fault; dump more tensors",
    )
    NO_OUTPUT = "unchecked", "it has no output"
    UNUSED = "unchecked", "no output depends on it"
    BRANCH_NOT_TAKEN = "unchecked", "its branch was not taken"
    NO_ITERATION = "unchecked", "the loop ran no iteration"
    CANNOT_REPLAY = "unchecked", "the reference cannot replay it on the target's inputs"
    CANNOT_EXPOSE = "unchecked", "the target runs it only as part of a larger graph, with its output hidden"
    CANNOT_RUN_APART = "unchecked", "it cannot be run apart from {}"
    CANNOT_COMPARE_APART = "unchecked", "it cannot be compared apart from {}"
    VARIES = "unchecked", "it was wrong in one run and right in others"
    TARGET_FAILS = "unchecked", "the target fails on the model as a whole"
    TARGET_CHANGES_OUTPUTS = "unchecked", "the target changes whatever it returns"
    REWRITE_FAILS = "unchecked", "the rewrite fails as a whole"
    TARGET_NOT_TRIED = "unchecked", "the rewrite does not run, so the target was not tried"
    NO_COUNTERPART = "unchecked", "nothing that it leads to has a counterpart in the rewrite"
    BESIDE_CULPRIT = "unchecked", "it could be compared only together with a node that is at fault"
    BESIDE_RANDOM = "unchecked", "it is fused with a random node, whose values have no counterpart"
    UNKNOWN_QUANTIZATION = "unchecked", "the rewrite quantizes it in a way whose ordinary loss is not known"

    # In a trace, where "match" means that the node ran and made no NaN or infinity.
    CARRIES_MASK = "match", "its infinite values are a mask, or were in its inputs on purpose"
    CONSTANT_NOT_FINITE = "match", "it is a constant that holds NaN or infinity"
    FINITE_AGAIN = "match", 'its input "{}" holds NaN or infinity, but its output is finite'
    INPUT_NOT_FINITE = "inherited", 'its input "{}" already holds NaN or infinity'
    AFTER_STOP = "unchecked", "the run stopped at {}"

    def __call__(self, *details: object, verdict: Verdict | None = None) -> Decision:
        return Decision(verdict or self.value[0], self, details)


@dataclass(frozen=True)
class Decision:
    """A verdict with its reason. `str` gives the sentence."""

    verdict: Verdict
    reason: Reason
    details: tuple[object, ...]

    def __str__(self) -> str:
        return str(self.reason.value[1].format(*self.details))
