"""The sites of a lossy rewrite, ranked by what each costs the final outputs."""

from __future__ import annotations

import contextlib
import copy
import math
import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdbg.base.records import Site, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.final_outputs import Metric, final_error
from onnxdbg.engine.session import Session
from onnxdbg.graph.cut import Subgraph
from onnxdbg.graph.edit import Editor, keep_only, rename_writes
from onnxdbg.graph.types import element_type, is_array, value_info
from onnxdbg.measure.distance import SMALLEST_MASK, mask_threshold
from onnxdbg.measure.parts import error_above, split
from onnxdbg.measure.precision import is_float
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.rewrite.mixing import Mixer
from onnxdbg.search.rewrite.runner import RewriteRunner
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.worker.runner import OutOfTimeError

Outputs = dict[str, Any]

TIER = 64  # sites are measured this many at a time, those with the largest own error first
TOGETHER = 16
MOST_SECONDS = 60
SHOWN = 10  # sites in a summary
MOST_SECONDS_UNSHOWN = 15
MOST_PROTOBUF_BYTES = 1900 << 20
MOST_STACKED_BYTES = 256 << 20
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# What onnxruntime's quantizers add to the name of the node that they replace.
QUANTIZED_SUFFIX = re.compile(r"_(quant|Q[2348])$")
# What loading calls a node that has no name, or that of an earlier node; and how a user gives the same names.
GENERATED_NAME = re.compile(r"\w+#\d+'*")
NAMING_CODE = """names = {""}
for i, node in enumerate(model.graph.node):
    if node.name in names:
        node.name = f"{node.op_type}#{i}"
    names.add(node.name)"""


@dataclass(eq=False)
class _MeasuredSite:
    """A site with the errors that it adds."""

    site: Site
    position: int
    errors: dict[int, dict[str, Stored]] = field(default_factory=dict)  # by sample
    own: list[float] = field(default_factory=list)


class Ranking:
    """Measures what each site costs the final outputs."""

    def __init__(self, session: Session, searches: Sequence[RewriteSearch], metric: Metric | None) -> None:
        self.mixer = Mixer(searches)
        self.session = session
        self.searches = searches
        self.metric = metric
        self.expected = [{name: one.expected[name].read() for name in one.graph.outputs} for one in searches]
        self._parts = [{name: split(value) for name, value in each.items()} for each in self.expected]

    def run(self) -> list[Site]:
        places = sorted(self._places(), key=lambda place: -max(place.own))
        done: list[_MeasuredSite] = []
        end = time.monotonic() + MOST_SECONDS
        with contextlib.suppress(OutOfTimeError):
            for start in range(0, len(places), TIER):
                if time.monotonic() > end:
                    break
                tier = sorted(places[start : start + TIER], key=lambda place: place.position)
                for first in range(0, len(tier), TOGETHER):
                    self.session.tell(f"ranking sites ({len(done)} of {len(places)})")
                    some = tier[first : first + TOGETHER]
                    for place, cost in zip(some, self._costs(some, np.eye(len(some))), strict=True):
                        place.site = replace(place.site, cost=cost)
                    done += some
        if len(done) < len(places):
            self.session.note(
                f"There was time to rank only the noisiest {len(done)} of the {len(places)} sites."
            )
        overflows = [self._overflow(nodes) for nodes in self.mixer.overflows]
        inside = {node for site in overflows for node in site.nodes}
        ranked = sorted((place.site for place in done), key=lambda site: -site.cost)
        sites = overflows + [site for site in ranked if not inside.issuperset(site.nodes)]
        with contextlib.suppress(OutOfTimeError):
            self._restore(sites)
        if any(map(has_unnamed_nodes, sites)):
            self.session.note(
                "Some nodes have no name of their own, and a quantizer excludes nodes only by name. "
                "The Sites tab of the explorer has the lines of Python that name them."
            )
        return sites

    def _overflow(self, nodes: list[str]) -> Site:
        """No finite error stands for it, so it comes first."""
        ours, alignment = self.mixer.ours, self.searches[0].alignment
        places = [ours.position[name] for name in nodes]
        regions = [region for region in self.searches[0].regions if not set(region.nodes).isdisjoint(places)]
        replaced_by = list(
            dict.fromkeys(name for region in regions for name in alignment.replacements(region))
        )
        return Site(nodes, [ours.ops[at] for at in places], ours.writes[places[0]][0], replaced_by, math.inf)

    def _restore(self, sites: list[Site]) -> None:
        """Run the real model with the original's nodes back at the first site, at the first two, and so on."""
        self.session.tell("restoring the costliest sites")
        restored: list[str] = []
        began = time.monotonic()
        extended = self.mixer.with_followers([site.nodes for site in sites])
        for rank, site in enumerate(sites[:TIER]):
            restored += extended[rank]
            if time.monotonic() - began < (MOST_SECONDS if rank < SHOWN else MOST_SECONDS_UNSHOWN):
                sites[rank] = replace(site, remaining=self._whole_error(restored))
        remaining = [site.remaining for site in sites if site.remaining is not None]
        total = self._whole_error([]) if len(sites) > 1 and sites[0].remaining is not None else None
        if total is None or not 0 < total < math.inf:
            return
        first, after = ", ".join(sites[0].nodes[:3]), f"from {total:.3g} to {remaining[0]:.3g}"
        if remaining[0] <= total / 2:
            self.session.note(
                f"Most of the loss comes from one site: restoring {first} takes the error {after}."
            )
            return
        half = next(
            (f"{n}" for n, error in enumerate(remaining, 1) if error <= total / 2), f"over {len(remaining)}"
        )
        self.session.note(
            f"No single site is the cause of the loss: restoring the costliest, {first}, takes the error "
            f"{after}, and halving it takes {half} of the {len(sites)} sites."
        )

    def _whole_error(self, restored: list[str]) -> float | None:
        """The mean over the samples. None where the mixed model cannot be compared, as when it is random."""
        mixer, errors = self.mixer, []
        model = None if mixer.theirs.random else mixer.mixed(restored)
        if model is None or model.proto.ByteSize() > MOST_PROTOBUF_BYTES:
            return None
        for sample, (search, feeds) in enumerate(zip(self.searches, mixer.feeds, strict=True)):
            runner = search.runner
            outcome = search.untouched
            if restored:
                with runner.limited(runner.worker):
                    outcome = runner.worker.run(model, feeds)
            actual = None if outcome.failure else mixer.outputs(outcome.values)
            if actual is None or any(
                np.shape(actual[name]) != value.shape
                for name, value in self.expected[sample].items()
                if isinstance(value, np.ndarray)
            ):
                return None
            errors.append(self._error(sample, actual))
        return statistics.fmean(errors)

    def _costs(self, places: Sequence[_MeasuredSite], settings: np.ndarray) -> list[float]:
        """The mean over the samples, for each row of settings."""
        each = []
        for sample, search in enumerate(self.searches):
            runner = search.runner
            columns = [
                (i, n, e) for i, place in enumerate(places) for n, e in place.errors.get(sample, {}).items()
            ]
            if not columns:
                each.append([0.0] * len(settings))
                continue
            errors, rows = (
                {name: error for _, name, error in columns},
                settings[:, [i for i, _, _ in columns]],
            )
            each.append([self._error(sample, actual) for actual in _injected(runner, errors, rows)])
        return [statistics.fmean(costs) for costs in zip(*each, strict=True)]

    def _error(self, sample: int, actual: Outputs | None) -> float:
        """By default, the largest relative L2 error of a float output or of a part of it; with none, of any."""
        expected = self.expected[sample]
        if actual is None:
            return math.inf
        if self.metric:
            return _metric_error(self.metric, expected, actual)
        floats = [n for n, v in expected.items() if isinstance(v, np.ndarray) and is_float(v.dtype.name)]
        errors = [error_above(0, expected[name], actual[name]) for name in floats or expected]
        for name in floats if max(errors) < math.inf else ():
            errors += [part.error(expected[name], actual[name]) for part in self._parts[sample][name]]
        return max(errors)

    def _places(self) -> list[_MeasuredSite]:
        places: dict[tuple[str, ...], _MeasuredSite] = {}
        for sample, search in enumerate(self.searches):
            ours, alignment = search.runner.ours, search.alignment
            for region in search.regions:
                check = search.check(region)
                if not check.lossy or not 0 < check.error < math.inf or check.verdict == "inherited":
                    continue
                if not set(ours.random).isdisjoint(region.nodes) or not (errors := _errors(search, region)):
                    continue
                data_nodes = ours.main_nodes(region.nodes)
                names, ops = [ours.names[at] for at in data_nodes], [ours.ops[at] for at in data_nodes]
                site = Site(
                    names, ops, next(iter(errors)), alignment.replacements(region), math.nan, clipped=0.0
                )
                place = places.setdefault(region.outputs, _MeasuredSite(site, region.nodes[-1]))
                place.errors[sample] = errors
                place.own.append(check.error)
                place.site = replace(
                    place.site,
                    snr_db=-20 * math.log10(statistics.fmean(place.own)),
                    clipped=max(place.site.clipped or 0.0, 0.0, *(one.clipped for one in check.calibration)),
                )
        return list(places.values())


def _errors(search: RewriteSearch, region: Region) -> dict[str, Stored]:
    """What the region adds. The rounding of its inputs is left to the sites that made them."""
    check, errors = search.check(region), {}
    for name, value in check.actual.items():
        base = check.baseline[name]
        if (
            not is_array(value)
            or not is_float(value.dtype)
            or (value.dtype, value.shape) != (base.dtype, base.shape)
        ):
            continue
        right = base.read()
        with np.errstate(all="ignore"):
            error = value.read() - right
        masked = (right <= mask_threshold(right)) & (right + error <= -SMALLEST_MASK)
        error = np.where(np.isfinite(error) & ~masked, error, 0).astype(right.dtype)
        if error.any():
            errors[name] = error
    return search.session.workspace.store(errors) if errors else {}


def _metric_error(metric: Metric, expected: Outputs, actual: Outputs) -> float:
    tensors = [
        Tensor(
            name, actual_dtype="", expected_source=_Copy(expected[name]), actual_source=_Copy(actual[name])
        )
        for name in expected
    ]
    return final_error(tensors, metric) or 0.0


@dataclass(frozen=True)
class _Copy:
    """A value that is copied for each reader, since a metric may well mask its arguments in place."""

    value: Any

    def read(self) -> Any:
        return copy.deepcopy(self.value)


def _injected(
    runner: RewriteRunner, errors: Mapping[str, Stored], settings: np.ndarray
) -> Iterator[Outputs | None]:
    """For each row of `settings`, which says which of `errors` are added. None where the model then fails."""
    ours, expected = runner.ours, runner.trace.expected
    sources = [ours.producer[name] for name in errors]
    reached = [*sources, *ours.downstream(sources, [at for at in range(len(ours)) if at not in ours.random])]
    outputs = [name for name in ours.all_writes(sorted(set(reached))) if name in ours.outputs]
    nodes = sorted(
        {*ours.downstream(sources, reached)} | {at for at in sources if set(ours.parents(at)) & set(reached)}
    )
    fixed = {name: expected[name].read() for name in ours.outputs}
    if not outputs:
        yield from [fixed] * len(settings)
        return
    size = sum(expected[name].nbytes for name in outputs)
    stackable = all(is_array(expected[name]) for name in outputs)
    count = max(1, MOST_STACKED_BYTES // max(size, 1)) if stackable else 1
    for start in range(0, len(settings), count):
        rows = settings[start : start + count]
        stacked = (
            _run(runner, _in_a_loop(runner, _subgraph(runner, nodes, errors, outputs), rows))
            if len(rows) > 1
            else None
        )
        for index, row in enumerate(rows):
            if stacked:
                yield fixed | {name: value[index] for name, value in zip(outputs, stacked, strict=True)}
                continue
            subgraph = _subgraph(runner, nodes, errors, outputs)
            subgraph.model.proto.graph.initializer.append(
                numpy_helper.from_array(row.astype(np.float32), "~row")
            )
            alone = _run(runner, subgraph)
            yield fixed | dict(zip(outputs, alone, strict=True)) if alone else None


def _run(runner: RewriteRunner, subgraph: Subgraph[Stored]) -> list[Any]:
    reference = runner.session.reference
    with runner.limited(reference):
        outcome = reference.run(subgraph.model, subgraph.feeds)
    values = (
        [] if outcome.failure else [outcome.values[o.name].read() for o in subgraph.model.proto.graph.output]
    )
    outcome.discard()
    return values


def _subgraph(
    runner: RewriteRunner, nodes: list[int], errors: Mapping[str, Stored], outputs: list[str]
) -> Subgraph[Stored]:
    """It reads the setting from a tensor "~row", which the caller provides."""
    ours, expected = runner.ours, runner.trace.expected
    subgraph = runner.trace.cutter.cut(nodes, outputs, static=True)
    body, slots = subgraph.model.proto.graph, {name: slot for slot, name in enumerate(errors)}
    edit, exact = Editor(body), {name: f"{name}~exact" for name in errors}
    del body.node[:]

    def feed(name: str, value: Stored) -> str:
        subgraph.feeds[name] = value
        body.input.append(value_info(name, value))
        return name

    def add_error(name: str) -> None:
        flag = edit.add("Gather", "~row", edit.constant(np.int64(slots[name])))
        flag = edit.add("Cast", flag, to=element_type(errors[name].dtype))
        edit.add("Add", exact[name], edit.add("Mul", feed(f"{name}~error", errors[name]), flag), output=name)

    # Nothing before these is disturbed, so their nodes need not run.
    first = {name for name in errors if ours.producer[name] not in nodes}
    for declared in (body.input, body.initializer):
        keep_only(declared, lambda value: value.name not in first)
    for name in filter(first.__contains__, errors):
        subgraph.feeds.pop(name, None)
        feed(exact[name], expected[name])
        add_error(name)
    for at in nodes:
        body.node.append(ours.nodes[at])
        rename_writes(body.node[-1:], exact)
        for name in filter(errors.__contains__, ours.writes[at]):
            add_error(name)
    return subgraph


def _in_a_loop(runner: RewriteRunner, subgraph: Subgraph[Stored], rows: np.ndarray) -> Subgraph[Stored]:
    """One pass for each row, so that the model is loaded once."""
    graph, info = subgraph.model.proto.graph, helper.make_tensor_value_info
    first = [
        helper.make_node("Gather", ["~rows", "~pass"], ["~row"]),
        helper.make_node("Identity", ["~go"], ["~go on"]),
    ]
    results = [info(o.name, element_type(runner.trace.expected[o.name].dtype), None) for o in graph.output]
    body = helper.make_graph(
        [*first, *graph.node],
        "pass",
        [info("~pass", onnx.TensorProto.INT64, []), info("~go", onnx.TensorProto.BOOL, [])],
        [info("~go on", onnx.TensorProto.BOOL, []), *results],
    )
    stacked = [info(f"{result.name}~all", result.type.tensor_type.elem_type, None) for result in results]
    constants: dict[str, np.ndarray] = {
        "~rows": rows.astype(np.float32),
        "~passes": np.array(len(rows), np.int64),
        "~yes": np.array(True),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    del graph.node[:], graph.output[:]
    graph.node.append(
        helper.make_node("Loop", ["~passes", "~yes"], [value.name for value in stacked], body=body)
    )
    graph.output.extend(stacked)
    return subgraph


def has_unnamed_nodes(site: Site) -> bool:
    return any(map(is_generated, site.nodes))


def is_generated(name: str) -> bool:
    return bool(GENERATED_NAME.fullmatch(name))


def exclusions(sites: Sequence[Site], rewrite: bytes | None) -> list[str]:
    """The original's names, and those that the nodes had by the time the quantizer read its list.

    `quantize_dynamic` first turns a Gemm into a MatMul of another name, and `quant_pre_process` fuses nodes.
    """
    ops = {node.name: node.op_type for node in onnx.ModelProto.FromString(rewrite or b"").graph.node}
    names: list[str] = []
    for site in sites:
        names += site.nodes
        # The rewrite of unnamed nodes cannot tell what they would be called, and its own numbers mean other nodes.
        names += [f"{name}_MatMul" for name in site.nodes if is_generated(name) and name.startswith("Gemm#")]
        for name in site.replaced_by:
            if not is_generated(name) and (ops.get(name) in WEIGHTED or QUANTIZED_SUFFIX.search(name)):
                names.append(QUANTIZED_SUFFIX.sub("", name))
    return list(dict.fromkeys(names))
