"""Many samples run on one conversion, and those that stand out are searched."""

import numpy as np
import pytest
from decoders import Counting
from planting import blamed, chain, on_onnxruntime
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.measure.outputs import cosine, top1
from onnxdbg.targets import Target

ABS = """g (float[4] x) => (float[4] z) {
    ["abs"] y = Abs(x)
    ["sqrt"] z = Sqrt(y)
}"""


def samples(count, shape=(4,), negative=()):
    rng = np.random.default_rng(0)
    for at in range(count):
        yield {"x": (rng.random(shape, np.float32) + 1) * np.float32(-1 if at in negative else 1)}


def abs_as_relu(model, feeds):
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Abs", "Relu")
    return on_onnxruntime(model, feeds)


def test_sixty_samples_take_at_most_four_conversions(tmp_path):
    report = onnxdbg.diff(chain(6), samples(60, (3, 4)), Counting(tmp_path / "tally"))
    assert report.ok and len(report.sample_errors) == 60
    assert len((tmp_path / "tally").read_bytes()) <= 4


def test_a_fault_on_one_late_sample_is_named_with_it():
    report = onnxdbg.diff(parse(ABS), samples(40, negative=[33]), abs_as_relu)
    assert blamed(report) == [("values", ["abs"])] and report.findings[0].sample == 33
    assert "at sample 33" in repr(report) and (report.tensor("x").expected < 0).all()


def test_so_is_one_that_the_final_outputs_hide():
    hidden = ABS.replace("Sqrt(y)", "Sub(y, y)")
    (finding,) = onnxdbg.diff(parse(hidden), samples(40, negative=[21, 33]), abs_as_relu).findings
    assert (finding.nodes, finding.sample) == (["abs"], 21)


def fuses_wrongly(model, feeds):
    """Only where the result of Abs is no output, so that no exposed run shows it."""
    hidden = len(model.graph.node) > 1 and all(output.name != "y" for output in model.graph.output)
    return (abs_as_relu if hidden else on_onnxruntime)(model, feeds)


def test_so_is_one_that_only_the_untouched_model_has():
    (finding,) = onnxdbg.diff(parse(ABS), samples(20, negative=[17]), fuses_wrongly).findings
    assert (finding.nodes, finding.sample) == (["abs", "sqrt"], 17)


class WrongWhenExposed(Counting):
    def convert(self, job):
        if len(job.model.graph.output) > 1:
            job.model.graph.node[1].op_type = "Abs"
        return super().convert(job)


def test_what_only_exposing_does_is_looked_into_once(tmp_path):
    few, many = tmp_path / "few", tmp_path / "many"
    for tally, count in ((few, 10), (many, 30)):
        assert onnxdbg.diff(chain(4, ("Neg", "Sin")), samples(count, (3, 4)), WrongWhenExposed(tally)).ok
    assert many.read_bytes() == few.read_bytes()


def test_a_folder_gives_a_sample_for_each_file(tmp_path):
    for at, sample in enumerate(samples(12, negative=[10])):
        np.savez(tmp_path / f"{at}.npz", **sample)
    assert onnxdbg.diff(parse(ABS), tmp_path, abs_as_relu).findings[0].sample == 10


def test_the_repair_is_checked_on_every_sample():
    repair = onnxdbg.repair(parse(ABS), samples(20, negative=[13]), abs_as_relu)
    assert repair.status == "repaired" and len(repair.report.sample_errors) >= 20


class Stale(Target):
    """Its tenth run on one conversion gives the answer of the ninth."""

    name, dynamic = "stale", True

    def convert(self, job):
        answers = []

        def run(feeds):
            answers.append(on_onnxruntime(job.model, feeds))
            return answers[-2 if len(answers) == 10 else -1]

        return run


def test_a_fault_of_running_one_conversion_many_times_is_not_lost_in_the_search():
    (finding,) = onnxdbg.diff(parse(ABS), samples(12), Stale()).findings
    assert finding.sample == 9 and "from one run to the next" in finding.message


def test_a_bad_sample_is_named_and_a_used_iterator_refused():
    given = iter([*samples(10), {"x": np.ones(5, "f")}])
    with pytest.raises(OnnxdbgError, match="Sample 10"):
        onnxdbg.diff(parse(ABS), given, "ort")
    with pytest.raises(OnnxdbgError, match="only once"):
        onnxdbg.diff(parse(ABS), given, "ort")


def test_the_named_metrics():
    expected = {"logits": np.array([[1.0, 2], [4, 3]]), "cache": np.array([[1.0, 2]])}
    actual = {"logits": np.array([[1.0, 9], [3, 4]]), "cache": np.array([[2.0, 1]])}
    assert top1(expected, actual) == 0.5 and top1(expected, expected) == 1
    assert cosine({"y": np.array([1.0, 0])}, {"y": np.array([1.0, 1])}) == pytest.approx(0.5**0.5)
    assert cosine({"y": np.zeros(2)}, {"y": np.zeros(2)}) == 1
    assert np.isnan(cosine({"y": np.ones(2)}, {"y": np.array([1, np.nan])}))


@pytest.mark.parametrize("metric", ["top1", "cosine"])
def test_a_named_metric_sets_the_final_error(metric):
    feeds = {"x": np.array([-9, 1, 2, 3], "f")}
    assert onnxdbg.diff(parse(ABS), feeds, abs_as_relu, metric=metric).final_error > 0.3
    assert onnxdbg.diff(parse(ABS), feeds, "ort", metric=metric).final_error == 0


def test_an_unknown_metric_is_refused():
    with pytest.raises(OnnxdbgError, match="'top1' and 'cosine'"):
        onnxdbg.diff(parse(ABS), None, "ort", metric="top5")


class KeepsFirstSize(Target):
    """Its mean divides by the size that the conversion ran on first."""

    name, dynamic = "keeps", True

    def convert(self, job):
        sizes = []

        def run(feeds):
            sizes.append(next(iter(feeds.values())).size)
            is_mean = any(node.op_type == "ReduceMean" for node in job.model.graph.node)
            scale = np.float32(sizes[-1] / sizes[0] if is_mean else 1)
            return [output * scale for output in on_onnxruntime(job.model, feeds)]

        return run


def test_a_few_sizes_also_run_on_one_conversion():
    model = parse("g (float[n] x) => (float[1] z) { y = Abs(x) z = ReduceMean(y) }")
    wrong, right = onnxdbg.compare(model, None, [KeepsFirstSize(), "ort"], shapes={"n": [2, 3]}).rows
    assert right.ok and "from one run to the next" in wrong.findings[0].message
    assert wrong.report.sample_errors == [0, pytest.approx(0.5)]


@pytest.mark.parametrize(
    ("negative", "status"), [([0], "match"), (range(1, 12), "match"), (range(12), "inconclusive")]
)
def test_nan_on_the_reference_is_judged_over_all_samples(negative, status):
    model = parse("g (float[4] x) => (float[4] y) { y = Log(x) }")
    report = onnxdbg.diff(model, samples(12, negative=negative), "ort")
    assert report.status == status and "NaN or infinity on the reference too" in repr(report)


def exposes_nothing(model, feeds):
    if len(model.graph.output) > 1:
        raise RuntimeError("one output only")
    return on_onnxruntime(model, feeds)


def test_the_headline_says_which_nodes_were_not_checked_on_every_sample():
    branches = """g (float[4] x) => (float[4] z) {
        c = Constant<value=bool{1}>()
        z = If(c)<then_branch=t() => (float[4] y) { y = Abs(x) }, else_branch=e() => (float[4] n) { n = Neg(x) }>
    }"""

    def headline(text, target):
        return repr(onnxdbg.diff(parse(text), samples(12), target)).splitlines()[0]

    assert headline(branches, "ort").endswith("the nodes inside If were checked on 1 of 12 runs")
    assert headline(ABS, exposes_nothing).endswith("the nodes on only 1 of 12 runs")
    assert "of 12" not in headline(ABS, "ort")


def test_the_sample_on_which_the_exposed_run_fails_is_searched():
    def target(model, feeds):
        is_negative = any((value < 0).all() for value in feeds.values())
        return (
            exposes_nothing(model, feeds)
            if is_negative and len(model.graph.output) > 1
            else abs_as_relu(model, feeds)
        )

    report = onnxdbg.diff(parse(ABS.replace("Sqrt(y)", "Sub(y, y)")), samples(12, negative=[9]), target)
    assert blamed(report) == [("values", ["abs"])] and report.findings[0].sample == 9
