"""What is recorded: counts and work, lines, passes and fusion's reasons; and that it changes no result."""

import re

import numpy as np
import pytest
from tensor.oracle import assert_close, normal
from viz.pages import line_of, parts_of

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor, Variable, viz
from treadle.support import recorder as recording
from treadle.support.recorder import recorder
from treadle.viz import page
from treadle.viz.folding import folds

pytestmark = pytest.mark.usefixtures("known_roofs")
A, B = normal(12, 20), normal(20, 16)


@pytest.fixture
def recorded(tmp_path):
    def record(program):
        with viz.record(tmp_path / "page.html"):
            program()
        return parts_of((tmp_path / "page.html").read_text())

    return record


def test_nothing_is_recorded_when_it_is_off(recorded, monkeypatch):
    recorded(lambda: None)
    for name in ("users_lines", "Origin", "Story", "Profile"):
        monkeypatch.setattr(recording, name, None)
    monkeypatch.setattr("treadle.runtime.loaded.Stopwatch", None)
    x = Tensor(A)
    assert_close((x * x).sum().gradient(x)[0], 2 * A)
    assert not recorder.askers and x._value.origin is None


@pytest.mark.parametrize("device", ["CPU", "SIM"])
def test_calls_and_work_are_counted_inside_nested_loops(recorded, device):
    def program():
        x, w = Tensor(A[:3], device), Tensor(B @ B.T / 20, device)

        def inner(_):
            x.assign(x @ w)

        td.loop(2, lambda _: td.loop(3, inner))
        assert_close(x, A[:3] @ np.linalg.matrix_power(B @ B.T / 20, 6))

    index = recorded(program)["index"]
    (product,) = (kernel for kernel in index["kernels"] if kernel["operations"])
    assert (product["count"], product["operations"]) == (6, 6 * 2 * 3 * 20 * 20)
    assert product["bytes"] == 6 * 4 * (60 + 400 + 60)
    assert [plan.get("trips") for plan in index["plans"]] == [None, 2, 3]
    (run,) = index["runs"]
    sites, starts, lengths = np.reshape(run["laps"], (-1, 3)).T
    assert starts[0] >= 0 and all(starts + lengths <= [*starts[1:], run["end"] - run["start"]])
    for number, site in enumerate(index["sites"]):
        assert (site["count"], site["nanoseconds"]) == (sum(sites == number), lengths[sites == number].sum())


def test_work_follows_a_variable_and_a_replay_is_seen_by_a_later_page(recorded):
    a, b, rows = Tensor(A).realize(), Tensor(B).realize(), Variable("rows", 1, 12)
    product = td.jit(lambda count: a[:count] @ b)
    for counts in ([2, 5], [7]):
        (kernel,) = recorded(lambda: [product(rows.bind(n)) for n in counts])["index"]["kernels"]  # noqa: B023
        assert (kernel["count"], kernel["operations"]) == (len(counts), 2 * sum(counts) * 20 * 16)


def test_totals_go_on_when_the_timeline_is_full(recorded, monkeypatch):
    monkeypatch.setattr(page, "Profile", lambda: recording.Profile(room=5))
    x = Tensor(A).realize()

    def halve(_):
        x.assign(x / 2)

    index = recorded(lambda: [td.loop(4, halve) for _ in range(3)])["index"]
    assert sum(len(run["laps"]) for run in index["runs"]) == 3 * 5
    assert [kernel["count"] for kernel in index["kernels"] if kernel["operations"]] == [12]


def test_a_bad_index_is_reported_as_without_timing(recorded):
    def program():
        with pytest.raises(IndexError, match="index 12 is out of range for an axis of size 12"):
            (Tensor(A) + 1).contiguous()[Tensor([3, 12])].realize()

    assert recorded(program)["index"]["runs"]


def test_a_loop_whose_length_varies_shows_the_most_that_its_plan_serves(recorded):
    doubled = td.jit(lambda x: td.loop(x.shape[0], lambda i: x[i] * 2), dynamic=True)
    index = recorded(lambda: assert_close(doubled(Tensor(A[:5])), A[:5] * 2))["index"]
    assert [plan.get("trips") for plan in index["plans"]] == [None, 16]
    assert max(kernel["count"] for kernel in index["kernels"]) == 5


def test_debug_lists_the_kernels_in_a_loop(capsys):
    x = Tensor(A).realize()

    def halve(_):
        x.assign(x / 2)

    with Context(DEBUG=2):
        td.loop(4, halve)
    assert re.search(r"loop_4 .* us.*\nCPU +(div|mul)\[\w*\] .* GB/s  4 calls", capsys.readouterr().err)
    assert_close(x, A / 16)


def test_a_gradient_is_put_down_to_the_line_that_it_differentiates(recorded):
    def program():
        a, b = Tensor(A), Tensor(B)
        hidden = a @ b
        loss = hidden.tanh().sum()
        loss.gradient(b)[0].realize()

    index = recorded(program)["index"]
    lines = [line_of(index, site["places"][0]) for site in index["sites"]]
    assert lines == [("hidden = a @ b", False), ("hidden = a @ b", True)]


def test_a_pass_shows_its_rules_and_what_it_changed(recorded):
    plan = recorded(lambda: td.plan((Tensor(A) * 1).exp() * 2 + 3))["plan-0"]

    def names(step, nodes):
        graph = plan["graphs"][step["graph"]]["nodes"]
        return sorted(plan["looks"][graph[at][0]]["name"] for at in nodes)

    written, simplified, contracted, _ = plan["passes"]
    assert [(rule["name"], rule["count"]) for rule in simplified["rules"]] == [("times_one", 1)]
    assert (names(written, simplified["removed"]), simplified["added"]) == (["constant 1", "mul"], [])
    assert names(simplified, contracted["removed"]) == ["add", "mul"]
    assert names(contracted, contracted["added"]) == ["fma"]


def chain(rows, inner):
    return Tensor.empty(rows, inner) @ Tensor.empty(inner, rows) @ Tensor.empty(rows, inner)


@pytest.mark.parametrize(
    ("make", "settings", "reasons"),
    [
        (lambda: Tensor(A).exp() @ Tensor(B), {}, {"FACTOR", "NO_STAGES"}),
        (lambda: Tensor(A).exp().contiguous() + 1, {}, {"CONTIGUOUS"}),
        (lambda: Tensor(A).cumsum(1) + 1, {}, {"BARRIER"}),
        (lambda: chain(16, 16), {}, {"REDUCTION_IN_REDUCTION", "EPILOGUE", "NARROW"}),
        (lambda: chain(32, 4), {}, {"REDUCTION_IN_REDUCTION", "EPILOGUE", "FITS_IN_CACHE"}),
        (lambda: chain(32, 4), {"PCONTIG": 0}, {"REDUCTION_IN_REDUCTION", "EPILOGUE", "PCONTIG"}),
        (lambda: chain(32, 4), {"PCONTIG": 2}, set()),
        (lambda: (x := Tensor.empty(300, 300)) - x.max(), {}, {"REDUCTION_BROADCAST", "NO_THREADS"}),
    ],
)
def test_each_stored_value_has_the_reasons_that_fusion_had(make, settings, reasons):
    with Context(NOOPT=1, **settings):
        plan = parts_of(td.plan(make())._repr_html_().replace("&quot;", '"').replace("&gt;", ">").replace("&lt;", "<"))
    fates, given = plan["plan-0"]["fates"], plan["plan-0"]["reasons"]
    *temporaries, result = (set(given[str(at)]) for at, fate in enumerate(fates) if fate == "stored")
    assert (temporaries, result) == ([reasons] * bool(reasons), {"RESULT"})


def test_the_opts_paste_back_and_the_steps_end_in_the_kernel(recorded):
    product = Tensor(A) @ Tensor(B)
    kernel = recorded(lambda: td.plan(product))["kernel-0"]
    opts = [eval(text, {"Opt": Opt, "OptOps": OptOps, "AxisType": AxisType}) for text in kernel["opts"]]
    (call,) = td.plan(product.contiguous(opts=opts)).calls
    assert opts and [step["opt"] for step in kernel["steps"]] == [None, *kernel["opts"]]
    assert (kernel["steps"][-1]["text"], kernel["nest"], kernel["source"]) == (str(call), call.nest, call.source)


def test_a_cuda_plan_has_its_source_and_ptx(recorded):
    pytest.importorskip("cuda.bindings")
    kernel = recorded(lambda: td.plan(Tensor.empty(64, device="CUDA").exp()))["kernel-0"]
    assert "__global__" in kernel["source"] and ".entry" in kernel["assembly"]


def test_folds_hide_only_exact_repeats():
    random = np.random.default_rng(0)
    for _ in range(30):
        looks, repeats = [], 0
        for section in range(3):
            layer, times = (
                [*random.integers(0, 6, random.integers(8, 30)).tolist(), 10 + section],
                random.integers(4, 9),
            )
            looks += random.integers(0, 6, 15).tolist() + layer * times
            repeats += len(layer) * (times - 1)
        found = folds(looks)
        for start, end, times in found:
            assert looks[start:end] == looks[start - (end - start) // times : start] * times
        assert all(before.end <= after.start for before, after in zip(found, found[1:]))  # noqa: RUF007
        assert sum(end - start for start, end, _ in found) >= repeats
