"""Target descriptions."""

import dataclasses
import platform

import pytest

from treadle.targets import target as targets
from treadle.targets.target import architecture, runs_here, target_for

IS_X86 = platform.machine() == "x86_64"


@pytest.mark.parametrize(
    ("name", "instruction_set", "vector_bytes", "registers", "has_fma"),
    [
        ("avx512", "x86_64", 64, 32, True),
        ("avx2", "x86_64", 32, 16, True),
        ("sse2", "x86_64", 16, 16, False),
        ("neon", "aarch64", 16, 32, True),
    ],
)
def test_named_targets_describe_their_instruction_sets(name, instruction_set, vector_bytes, registers, has_fma):
    target = target_for(name, 3)
    assert architecture(target.triple) == instruction_set
    assert (target.name, target.vector_bytes, target.registers, target.threads) == (name, vector_bytes, registers, 3)
    assert (target.has_fma, target.has_f16c) == (has_fma, has_fma)


def test_the_host_is_as_wide_as_the_widest_named_target_that_runs_here():
    host = target_for("host", 2)
    named = [target_for(name, 2) for name in ("avx512", "avx2", "sse2", "neon")]
    assert runs_here(host)
    assert host.vector_bytes == max(target.vector_bytes for target in named if runs_here(target))
    assert 4096 <= host.l1_bytes < host.l2_bytes


def test_another_architecture_or_a_missing_feature_does_not_run_here():
    assert runs_here(target_for("sse2", 1)) == IS_X86
    assert runs_here(target_for("neon", 1)) != IS_X86
    assert not runs_here(dataclasses.replace(target_for("host", 1), features="+no-such-feature"))


def test_a_system_that_does_not_tell_its_caches_gets_defaults(monkeypatch):
    monkeypatch.setattr(targets, "cache_bytes", lambda level: 0)
    target = target_for.__wrapped__("host", 1)
    assert (target.l1_bytes, target.l2_bytes) == (targets.DEFAULT_L1_BYTES, targets.DEFAULT_L2_BYTES)
