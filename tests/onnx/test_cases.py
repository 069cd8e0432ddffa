"""A sample of ONNX's official node cases. `make onnx-cases` runs them all."""

import collections

from onnx_cases import all_cases, has_our_types, opened, verdict

import treadle as td


def test_a_sample_passes_and_none_is_wrong():
    cases = all_cases()
    for device, sample in (("REF", cases[::5]), ("CPU", cases[::61]), ("REF", map(opened, cases[1::15]))):
        with td.Context(DEV=device):
            verdicts = {case.name: verdict(case) for case in sample if has_our_types(case)}
        assert not {name: reason for name, (outcome, reason) in verdicts.items() if outcome == "wrong"}
        counts = collections.Counter(outcome for outcome, _ in verdicts.values())
        assert counts["passed"] >= 0.9 * counts.total() > 0
