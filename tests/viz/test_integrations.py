"""The exported trace in Perfetto, and pages of runs on GPUs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensor.oracle import assert_close, normal
from viz.pages import parts_of

import treadle as td
from treadle import Context, Tensor
from treadle.support import recorder as recording
from treadle.viz import page

pytestmark = pytest.mark.long
A, B = normal(32, 32), normal(32, 32) / 6
COMPLAINTS = "select name, value from stats where value > 0 and severity in ('error', 'data_loss')"
SLICES = "slice join thread_track on slice.track_id = thread_track.id join thread using (utid)"


def repeated_product(x, w, times):
    def step(_):
        x.assign(x @ w)

    td.loop(times, step)
    return x


@pytest.fixture
def perfetto(browser):
    from viz.perfetto_engine import trace_processor

    return lambda: trace_processor(browser, browser.exported_trace())


def test_perfetto_finds_the_page_s_totals_in_the_trace(viewing, perfetto, tmp_path):
    with viewing():
        x = repeated_product(Tensor(A), Tensor(B), 7)
        x.shard(("CPU", "CPU:1"), axis=0).exp().sum(0).realize()  # é "quoted" \\
    index = parts_of((tmp_path / "page.html").read_text())["index"]
    with perfetto() as processor:
        assert processor.query(COMPLAINTS) == []
        totals = (
            f"select thread.name, count(*), sum(dur), max(depth) from {SLICES} where thread.name != 'Plans' group by 1"
        )
        found = {device: rest for device, *rest in processor.query(totals)}
        assert set(found) == {"CPU", "CPU:1"}
        for device, (count, nanoseconds, depth) in found.items():
            sites = [site for site in index["sites"] if site["device"] == device]
            assert (count, depth) == (sum(site["count"] for site in sites), 0)
            assert nanoseconds == pytest.approx(sum(site["nanoseconds"] for site in sites), abs=count)
        sources = [
            text
            for (text,) in processor.query(
                "select extract_arg(arg_set_id, 'args.source') from slice where category = 'kernel'"
            )
        ]
        assert sum("x @ w" in text for text in sources) >= 7
        assert any(text.endswith('# é "quoted" \\\\') for text in sources)
        assert processor.query("select count(*) from slice where name = 'matmul'") == [(7,)]
        reasons = processor.query(
            "select extract_arg(arg_set_id, 'args.reason') from slice where category = 'compile' order by ts"
        )
        assert reasons == [(each["reason"],) for each in index["compilations"]]
        assert processor.query("select max(value) from counter") == [(index["peakBytes"],)]


def test_perfetto_loses_nothing_of_two_threads_and_shows_the_cut(viewing, perfetto, monkeypatch):
    monkeypatch.setattr(page, "Profile", lambda: recording.Profile(room=3000))

    def work(_):
        with Context(VIZ=1):
            for _ in range(5):
                repeated_product(Tensor(A), Tensor(B), 400)

    with viewing(), ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    with perfetto() as processor:
        assert processor.query(COMPLAINTS) == []
        ((calls, depth),) = processor.query(f"select count(*), max(depth) from {SLICES} where thread.name = 'CPU'")
        ((notice,),) = processor.query("select name from slice where category = 'cut'")
        assert depth == 0 and calls >= 3000 and notice.startswith(f"Only the first {calls:,} of ")


@pytest.fixture(params=["CL", "CUDA"])
def gpu(request, tmp_path):
    """PoCL, or the emulated driver."""
    if request.param == "CL":
        yield "CL"
    else:
        import fake_cuda

        with fake_cuda.installed(tmp_path / "cache"):
            yield "CUDA"


def test_a_page_of_a_gpu_s_run(browser, viewing, gpu):
    with viewing(), Context(DEV=gpu):
        assert_close(repeated_product(Tensor(A), Tensor(B), 3), A @ np.linalg.matrix_power(B, 3))
        (Tensor(A).half() @ Tensor(B).half()).realize()  # halves
    ((_, _, _, calls, speed, _),) = (
        row for row in browser.rows(".ranking") if "x @ w" in row[0] and "matmul" in row[0]
    )
    assert calls == "3" and speed != "\N{EN DASH}" and f"{gpu} 100" in browser.texts(".roofline")[0]
    assert gpu in {event["args"]["name"] for event in browser.exported_events() if event["name"] == "thread_name"}
    assert set(browser.texts(".ranking .unit")) == ({"mma_16x8x16_f16"} if gpu == "CUDA" else set())
    browser.follow("tr.clickable", "matmul")
    assert browser.all(".axis.role-GLOBAL, .axis.role-LOCAL, .axis.role-WARP") and gpu in browser.one(".facts").text
    language, source, assembly = {
        "CL": ("OpenCL C", "__kernel", "keeps its assembly"),
        "CUDA": ("CUDA C", "__global__", ".entry"),
    }[gpu]
    for tab, expected in ((language, source), ("Assembly", assembly)):
        browser.press(".choice button", tab)
        assert expected in browser.one(".listing").text
