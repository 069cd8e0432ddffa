"""A sample of ONNX's official node cases. `make onnx-cases` runs them all."""

import collections

from onnx_cases import all_cases, has_our_types, verdict

import treadle as td


def test_a_sample_passes_and_none_is_wrong():
    for device, stride in (("REF", 5), ("CPU", 61)):
        with td.Context(DEV=device):
            verdicts = {case.name: verdict(case) for case in all_cases()[::stride] if has_our_types(case)}
        assert not {name: reason for name, (outcome, reason) in verdicts.items() if outcome == "wrong"}
        counts = collections.Counter(outcome for outcome, _ in verdicts.values())
        assert counts["passed"] >= 0.9 * counts.total() > 0
