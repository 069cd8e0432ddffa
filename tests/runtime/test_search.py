"""BEAM. Kernels really run, but their times and the clock are made up, so every search here goes the same way."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor, Variable
from treadle.cli.main import main
from treadle.kernel.ir.expression import Reduce, Rewriter, holds
from treadle.kernel.ir.text import kernel_text
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.tuning import tuned
from treadle.runtime import search
from treadle.runtime.compiling import compile_graph
from treadle.runtime.families import forget_families
from treadle.runtime.search import beam, check, moves
from treadle.runtime.search.bench import CpuBench
from treadle.runtime.search.scratch import Fill, Scratch
from treadle.support.errors import SettingError

random = np.random.default_rng(4)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def request_of(tensor, number=-1):
    with Context(BEAM=0):
        kernel, _, target = td.plan(tensor).calls[number]._request
    return kernel, target


def forget():
    search.searched.cache_clear()
    compile_graph.cache_clear()
    forget_families()


class Rig:
    """Each build takes a second, and each kernel is faster than those before it unless `seconds` is replaced."""

    def __init__(self, folder):
        self.folder, self.built, self.now = folder, [], 0.0
        self.seconds = lambda number: 0.02 * 0.9**number
        self.tamper = lambda number, kernel: kernel

    def bench(rig, target):
        class Scripted(CpuBench):
            def build(self, kernel):
                number = len(rig.built)
                run = super().build(rig.tamper(number, kernel))
                rig.built.append(kernel)
                rig.now += 1
                return lambda: run() * 0 + rig.seconds(number)

        return Scripted(target)

    @property
    def files(self):
        return list(self.folder.glob("searches/*.json"))


@pytest.fixture
def rig(monkeypatch, tmp_path):
    rig = Rig(tmp_path)
    monkeypatch.setattr(search, "bench_for", rig.bench)
    monkeypatch.setattr(beam, "monotonic", lambda: rig.now)
    with Context(BEAM=2, BEAM_SECONDS=8, CACHE_DIR=tmp_path):  # Half is kept for the end: four builds.
        yield rig


@pytest.fixture
def row_sums():
    values = normal(12, 40)
    return Tensor(values).realize().sum(1)


def test_the_fastest_schedule_is_chosen_within_the_budget(rig):
    a, b = normal(13, 22), normal(22, 19)
    product = Tensor(a) @ Tensor(b)
    opts = td.plan(product).calls[0].opts
    timed = rig.built[:4]
    assert timed[0] == tuned(*request_of(product)) and len(set(map(kernel_text, timed))) == 4
    assert rig.built[4].opts == ()  # The untuned kernel, for the check.
    assert opts == list(timed[3].opts)
    np.testing.assert_allclose(product.numpy(), a @ b, atol=1e-5)


def test_a_tuned_in_place_kernel_updates_its_data_exactly_once(rig):
    start, x, g = normal(9, 20), normal(7, 9), normal(7, 20)
    weights, count = Tensor(start).realize(), Tensor(np.arange(70, dtype=np.int32)).realize()
    weights -= Tensor(x).T @ Tensor(g)
    count += 1
    for tensor in (weights, count):
        plan = td.plan(tensor)
        assert "input" in repr(plan.calls[-1]).partition(" = ")[0]
        assert plan.calls[-1].opts != list(tuned(*request_of(tensor)).opts)
    np.testing.assert_allclose(weights.numpy(), start - x.T @ g, atol=1e-5)
    assert count.tolist() == list(range(1, 71))


def test_explicit_opts_come_before_beam_and_beam_before_noopt(rig, row_sums):
    assert td.plan(row_sums.contiguous(opts=[])).calls[0].opts == [] and not rig.built
    with Context(NOOPT=1):
        assert td.plan(row_sums).calls[0].opts == list(rig.built[3].opts)


def test_sim_takes_the_heuristics(rig):
    sums = Tensor(normal(12, 40), device="SIM").sum(1)
    assert td.plan(sums).calls[0].opts == list(tuned(*request_of(sums)).opts) and not rig.built


def test_a_lucky_timing_does_not_beat_the_default(rig, row_sums):
    luck = iter([0.01] * 2)
    rig.seconds = lambda number: next(luck, 0.021) if number == 1 else 0.02
    assert td.plan(row_sums).calls[0].opts == list(rig.built[0].opts)
    assert next(luck, None) is None


def test_a_hopeless_candidate_runs_once(rig, row_sums):
    runs = []
    rig.seconds = lambda number: runs.append(number) or (1.0 if number else 0.02)
    td.plan(row_sums)
    assert [runs.count(number) for number in (1, 2, 3)] == [1, 1, 1]


def with_total(kernel, change):
    (stage,) = kernel.stages
    return kernel.with_stages([stage.rewritten(Rewriter(replaced={stage.reduction: change(stage.reduction)}))])


def test_a_winner_with_wrong_numbers_is_dropped(rig, row_sums):
    rig.tamper = lambda number, kernel: with_total(kernel, lambda total: total * 1.001) if number == 3 else kernel
    with pytest.warns(RuntimeWarning, match="did not match"):
        assert td.plan(row_sums).calls[0].opts == list(rig.built[2].opts)


def test_ctrl_c_keeps_what_was_found(rig, row_sums):
    interrupts = iter([KeyboardInterrupt])

    def interrupt(number, kernel):
        if number == 2 and (error := next(interrupts, None)):
            raise error
        return kernel

    rig.tamper = interrupt
    with pytest.raises(KeyboardInterrupt):
        row_sums.realize()
    builds = len(rig.built)
    assert td.plan(row_sums).calls[0].opts == list(rig.built[1].opts) and len(rig.built) == builds


def test_results_are_reused_for_the_same_target_unless_more_is_asked(rig, row_sums):
    first = td.plan(row_sums).calls[0].opts
    for changes, searches in [({}, False), ({"BEAM": 1}, False), ({"BEAM": 3}, True), ({"THREADS": 37}, True)]:
        forget()
        rig.built.clear()
        with Context(**changes):
            opts = td.plan(row_sums).calls[0].opts
        assert bool(rig.built) == searches and (searches or opts == first)


def test_damaged_and_outdated_results_are_misses(rig, row_sums, monkeypatch):
    kernel, target = request_of(row_sums)
    td.plan(row_sums)
    (path,), result = rig.files, search.saved.read(kernel, target)
    text = path.read_bytes()
    edited = json.dumps(json.loads(text) | {"opts": []}).encode()
    for damage in (b"", b"[1]", b"null", b"{}", b"\xff\x00", b"[" * 100_000, text[:-9], edited):
        path.write_bytes(damage)
        assert search.saved.read(kernel, target) is None
    search.saved.write(kernel, target, result._replace(opts=(Opt(OptOps.SWAP, "gone", 0),)))
    assert search.saved.read(kernel, target) is None
    path.write_bytes(text)
    assert search.saved.read(kernel, target) == result
    monkeypatch.setattr(search.saved, "compiler_version", lambda: "newer")
    assert search.saved.read(kernel, target) is None


def test_a_second_process_neither_searches_nor_compiles(tmp_path):
    script = "import treadle as td; print((td.Tensor([[1.0] * 24] * 5)).sum(1).tolist(), td.counters.compiled)"
    environment = {**os.environ, "TREADLE_CACHE_DIR": str(tmp_path), "BEAM": "1", "TREADLE_BEAM_SECONDS": "0.1"}
    first, second = (
        subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert int(first.stdout.split()[-1]) >= 2 and first.stderr == ""
    assert second.stdout == f"{[24.0] * 5} 0\n"


def test_the_cache_command_lists_and_clears(rig, row_sums, capsys):
    opts = td.plan(row_sums).calls[0].opts
    row_sums.realize()
    (notes := rig.folder / "searches/notes.json").write_text("mine")
    assert main(["cache", "--opts"]) == 0
    listing = capsys.readouterr().out
    assert all(part in listing for part in ("1 search result\n", "reduce_12_40", str(opts), "compiled file"))
    assert main(["cache", "clear", "--only", "searches"]) == 0
    assert rig.files == [notes] and list(rig.folder.glob("objects/*/*"))
    assert main(["cache", "clear"]) == main(["cache"]) == 0
    assert capsys.readouterr().out.endswith("0 search results\n0 compiled files, 0.0 MiB\n")


@pytest.mark.parametrize("value", [0, -1, "soon", float("nan"), float("inf"), None])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(SettingError, match="BEAM_SECONDS must be a finite number"):
        Context(BEAM_SECONDS=value)


def test_tensor_indices_stay_in_range_on_scratch_data(rig):
    table = normal(5, 33)
    rows = Tensor(table)[Tensor([4, -1, 0, 2, 2, 1, 3, 0])]
    for number in range(2):
        kernel, _ = request_of(rows, number)
        arrays = Scratch.of(kernel).arguments(Fill.NEGATIVE).arrays
        (indices,) = (a for a, each in zip(arrays, kernel.buffers) if each in kernel.operands and a.dtype.kind == "i")
        assert 0 <= indices.min() < indices.max() < 5
    np.testing.assert_array_equal(rows.numpy(), table[[4, -1, 0, 2, 2, 1, 3, 0]])
    assert len(rig.files) == 2


def test_variables_are_at_mid_range_even_past_the_end_of_a_buffer():
    kernel, _ = request_of(Tensor(normal(3, 10))[:, : Variable("n", 0, 100).bind(4)].sum(1))
    arguments = Scratch.of(kernel).arguments(Fill.MIXED)
    assert arguments.values == [50] and len(arguments.arrays[1]) == 2 * 10 + 50


@pytest.mark.parametrize(("least", "most", "rank"), [(4097, 65536, 2), (17, 64, 5), (0, 1 << 20, 2)])
def test_scratch_buffers_follow_the_sizes_that_are_timed_and_not_their_bounds(least, most, rank):
    x = Tensor.ones(*(Variable("n", least, most).bind(least) for _ in range(rank))).contiguous()
    kernel, _ = request_of(x)
    scratch = Scratch.of(kernel)
    assert [*map(len, scratch.spans.values())] == [np.prod([*scratch.values.values()])]
    assert len(scratch.spans[kernel.buffers[0]]) <= max(2 * least**rank, 1 << 24)


def test_a_new_amount_brings_its_own_padding():
    kernel, target = request_of(Tensor(normal(10, 7)).sum(1))
    start = apply_opts(kernel, [Opt(OptOps.PADTO, "i0", 4), Opt(OptOps.SPLIT, "i0", (4, AxisType.UPCAST))], target)
    found = {each.opts for steps in moves.variations(start) if (each := moves.replayed(kernel, steps, target))}
    assert (Opt(OptOps.PADTO, "i0", 3), Opt(OptOps.SPLIT, "i0", (3, AxisType.UPCAST))) in found
    assert (Opt(OptOps.SPLIT, "i0", (5, AxisType.UPCAST)),) in found and () in found


def checker_for(tensor):
    kernel, target = request_of(tensor)
    bench, default = CpuBench(target), tuned(kernel, target)
    checker = check.Checker(Scratch.of(kernel), bench, default, bench.build(default))
    return default, lambda candidate: checker.accepts(bench.build(candidate))


@pytest.mark.parametrize(
    "compute",
    [Tensor.layernorm, lambda x: x.cast("bfloat16").softmax(), lambda x: x.prod(1), lambda x: x.sum(1) > 0],
    ids=["layernorm", "bfloat16 softmax", "product", "threshold"],
)
def test_the_check_allows_reordered_totals(compute):
    default, accepts = checker_for(compute(Tensor(normal(50, 700))))
    assert accepts(default)


def test_the_check_sees_one_term_missing_from_a_million():
    default, accepts = checker_for(Tensor.empty(1 << 20, 2).sum(0).contiguous(opts=[]))
    (stage,) = default.stages
    guard = sum(axis.index for axis in stage.axes if stage.reduces(axis)) - 1
    assert accepts(default) and not accepts(default.with_stages([replace(stage, term_guards=(guard,))]))


def test_the_check_allows_a_maximum_nothing():
    default, accepts = checker_for(Tensor(normal(6, 50)).max(1))
    assert accepts(default)
    assert not accepts(with_total(default, lambda total: total * (1 + 2**-23)))
    assert not accepts(with_total(default, lambda total: Reduce(total.combine, total.term.apply(total.combine, 0))))


def test_a_long_kernel_is_sampled_and_yet_every_output_is_checked(monkeypatch):
    monkeypatch.setattr(check, "UNTUNED_POINTS", 1000)
    product = Tensor(normal(31, 20)) @ Tensor(normal(20, 45))
    kernel, _ = request_of(product)
    assert np.prod([axis.size for axis in check._sampled(kernel, Scratch.of(kernel)).axes]) <= 1000
    default, accepts = checker_for(product)
    assert accepts(default)
    (stage,) = kernel.stages
    for address in (46, 546):
        is_there = holds([stage.stores[0].address - address, address - stage.stores[0].address])
        assert not accepts(with_total(kernel, lambda total, is_there=is_there: is_there.where(total + 0.01, total)))
