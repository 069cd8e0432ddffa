"""Nothing is compiled twice, and nothing is taken for something else."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Tensor

SCRIPT = """
import json, sys
import numpy as np
import treadle as td

x = td.Tensor(np.array(json.load(sys.stdin), np.float32))
rows = td.Variable("rows", 1, 9).bind(int(sys.argv[1]))
result = (x[:rows] @ x.T).relu().layernorm()[td.Tensor([0, 2])].tolist()
print(json.dumps([td.counters.compiled, result]))
"""


def test_a_second_process_compiles_nothing(tmp_path):
    values, counts = normal(9, 5), []
    products = np.maximum(values @ values.T, 0)[[0, 2]]
    expected = (products - products.mean(1, keepdims=True)) / np.sqrt(products.var(1, keepdims=True) + 1e-5)
    for rows in ("3", "8"):
        environment = {**os.environ, "TREADLE_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": rows}
        command = [sys.executable, "-c", SCRIPT, rows]
        output = subprocess.check_output(command, input=json.dumps(values.tolist()), env=environment, text=True)
        compiled, result = json.loads(output)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        counts.append(compiled)
    assert counts[0] > 0 == counts[1]


def test_equal_layers_share_one_compilation():
    expected = normal(7, 27)
    x = Tensor(expected)
    for seed in range(30):
        weight = normal(27, 27, seed=seed) / 8
        x, expected = (x @ Tensor(weight)).tanh(), np.tanh(expected @ weight.astype(float))
    assert len(td.plan(x).calls) == 30
    td.counters.reset()
    assert_close(x, expected, rtol=1e-3, atol=1e-9)
    assert td.counters.compiled <= 1


def test_programs_that_look_alike_are_kept_apart():
    values, other = normal(6, 6), normal(6, 6, seed=1)
    x, y = Tensor(values), Tensor(other)
    assert_same(x - x, values - values)
    assert_same(x - y, values - other)
    assert_same(x - y.T, values - other.T)
    for factor in (0.0, -0.0, np.float32(0.1), np.nextafter(np.float32(0.1), np.float32(1))):
        assert (x * float(factor)).numpy().tobytes() == (values * np.float32(factor)).tobytes()


def test_python_threads_can_compute_at_once():
    def compute(seed):
        values = normal(150, 150, seed=seed)
        assert_close(Tensor(values) @ Tensor(values), values.astype(float) @ values, atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compute, range(16)))
