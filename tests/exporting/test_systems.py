"""Exports for each system, called as their users would call them."""

import functools
import http.server
import shutil
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from exporting.hosts import Refused, assert_all_close, from_c, in_node, run, sample, under_qemu
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait
from viz.browser import Browser

import treadle as td
from treadle import Tensor

EXAMPLES = Path(__file__).parents[2] / "examples"
ROW = np.arange(5, dtype=np.float32)


@pytest.mark.parametrize(
    ("suffix", "target", "host"), [(".so", "host", from_c), (".so", "neon", under_qemu), (".wasm", "host", in_node)]
)
def test_results_are_treadles_own(tmp_path, suffix, target, host):
    function, calls, expected = sample()
    td.export(function, *calls[0], path=tmp_path / f"model{suffix}", target=target, dynamic=True)
    assert (tmp_path / f"model{suffix}.weights").exists()
    assert_all_close(host(tmp_path, calls), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_webassembly_needs_no_maths_library(tmp_path, dtype):
    def function(x, y):
        return x.exp(), x.log(), x.sin(), x.cos(), x.atan(), x.erf(), x.erfc(), x.tanh(), x.round(), x**y, x.fmod(y)

    x, y = np.random.default_rng(0).normal(0, 4, (2, 64)).astype(dtype)
    x[:5] = np.nan, np.inf, -np.inf, 0, 1e22
    td.export(function, x, y, path=tmp_path / "model.wasm")
    for result, wanted in zip(in_node(tmp_path, [(x, y)]), function(torch.tensor(x), torch.tensor(y)), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=16 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


@pytest.mark.parametrize(
    ("target", "lacked", "host"),
    [
        ("avx2", "avx2", lambda folder, calls: from_c(folder, calls, "qemu-x86_64", "-cpu", "Nehalem")),
        ("neondot", "dotprod", functools.partial(under_qemu, processor="cortex-a53")),
    ],
)
def test_a_processor_without_the_instructions_is_told(tmp_path, target, lacked, host):
    td.export(lambda x: x * 2, ROW, path=tmp_path / "model.so", target=target)
    with pytest.raises(Refused, match=f"BAD_PROCESSOR.*lacks {lacked}"):
        host(tmp_path, [(ROW,)])


def test_two_objects_link_into_one_program(tmp_path):
    for name, scale in ("model", 2), ("other", 3):
        td.export(lambda x, scale=scale: x * scale, ROW, path=tmp_path / f"{name}.o")
    (tmp_path / "both.c").write_text('#include "model.h"\n#include "other.h"\n')
    run(tmp_path, "gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-c", "both.c")
    run(tmp_path, "ld", "-r", "model.o", "other.o", "-o", "both.o")
    assert_all_close(from_c(tmp_path, [(ROW,)], library="both.o"), [ROW * 2])


def test_libraries_for_macos_and_windows_link_with_nothing_left_undefined(tmp_path):
    function, calls, _ = sample()
    for suffix in ".dylib", ".dll":
        td.export(function, *calls[0], path=tmp_path / f"model{suffix}")
    apple, windows = ((tmp_path / name).read_bytes() for name in ("model.dylib", "model.dll"))
    assert struct.unpack_from("<4I", apple)[::3] == (0xFEEDFACF, 6)  # A 64-bit Mach-O library.
    assert b"/usr/lib/libSystem.B.dylib" in apple and b"_pthread_create" in apple
    assert windows.startswith(b"MZ") and b"treadle_model_run" in windows and (tmp_path / "model.lib").exists()


@pytest.mark.long
def test_the_page_reads_digits_that_are_drawn(tmp_path):
    shutil.copy(EXAMPLES / "digits/index.html", tmp_path)
    run(tmp_path, sys.executable, EXAMPLES / "train_digits.py", "--export", "digits.wasm")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ring = [(round(60 * np.sin(turn)), round(-100 * np.cos(turn))) for turn in np.linspace(0, 2 * np.pi, 13)]
    three = [(-50, -90), (30, -100), (50, -55), (-5, -5), (60, 40), (35, 95), (-55, 90)]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, Browser(tmp_path).driver as driver:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        driver.get(f"http://127.0.0.1:{server.server_port}/")
        canvas, answer, clear = driver.find_elements("css selector", "canvas, output, button")
        WebDriverWait(driver, 30).until(lambda _: answer.text == "Draw a digit.")
        for digit, (first, *rest) in (0, ring), (3, three):
            clear.click()
            pen = ActionChains(driver, 0).move_to_element_with_offset(canvas, *first).click_and_hold()
            for point in rest:
                pen.move_to_element_with_offset(canvas, *point)
            pen.release().perform()
            assert answer.text.startswith(f"That is a {digit} ")
        server.shutdown()


def test_javascript_reads_state_and_gets_errors(tmp_path):
    total = Tensor.zeros(2).contiguous()
    td.export(lambda at: total.assign(total + Tensor(ROW)[at]) * 1, np.array([1, 2]), path=tmp_path / "a b.wasm")
    script = """
    const model = await (await import("./a%20b.mjs")).load();
    for (const at of [{ data: [3, 4], shape: [2] }, { data: [0, 9], shape: [2] }, { data: [0], shape: [1] }, 0.5]) {
      try { model.run({ at }); } catch (error) { console.log(error.status); }
    }
    console.log(...model.state().total.data);
    model.reset();
    console.log(...model.state().total.data);
    """
    printed = run(tmp_path, "node", "--input-type=module", input=script, text=True)
    assert printed.splitlines() == ["BAD_INDEX", "BAD_SIZE", "BAD_ARGUMENT", "3 4", "0 0"]
