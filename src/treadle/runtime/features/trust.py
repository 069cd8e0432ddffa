"""What is known of each device's features. It is kept on disk for the card and driver, so that each is checked once."""

from __future__ import annotations

import json
import warnings
import weakref

from treadle.backends.interface import Accelerator
from treadle.backends.llvm.cache import find_object, store_object
from treadle.kernel.ir.nest import Nest
from treadle.runtime.features import names
from treadle.support.errors import DeviceError
from treadle.targets.target import Target, with_tf32


class Trust:
    def __init__(self, device: Accelerator) -> None:
        self._device, self._key = weakref.proxy(device), f"features of {device.title}, {device.driver}"
        self._faults: dict[str, str | None] = self._saved()
        """For each feature that has been checked, what is wrong with it, or None."""
        self._warned: set[str] = set()

    def _saved(self) -> dict[str, str | None]:
        return dict(json.loads(find_object(self._key) or "{}"))

    @property
    def faulty(self) -> list[str]:
        return sorted(feature for feature, fault in self._faults.items() if fault)

    @property
    def identity(self) -> str:
        """A part of a kernel's cache key. Code that is found under it needs no further check."""
        return f"{self._key} but {self.faulty}"

    def check(self, feature: str) -> str | None:
        """Runs the check afresh, and gives its fault. An error may not last, so only a wrong value is kept on disk."""
        from treadle.runtime.features.checks import fault_in  # Most processes find every verdict on disk.

        try:
            fault = fault_in(self._device, feature)
            store_object(self._key, json.dumps(self._saved() | {feature: fault}).encode())
        except DeviceError as error:
            fault = str(error).rstrip(".")
        self._faults[feature] = fault
        return fault

    def can_do_without(self, feature: str) -> bool:
        if feature in (names.GRAPHS, names.LOOPS, names.SPECIAL_VALUES):
            return True
        target = with_tf32(self._device.target)
        return names.without(target, [feature]) != target

    def is_sound(self, feature: str) -> bool:
        """Whether the feature passes its check. A fault gives one warning, or an error if kernels need the feature."""
        fault = self._faults[feature] if feature in self._faults else self.check(feature)
        if not fault:
            return True
        name = self._device.name
        problem = f"{name}, {self._device.title}, failed its check of {feature}: {fault}."
        report = f"For a bug report, run: treadle devices {name} --check"
        if not self.can_do_without(feature):
            raise DeviceError(f"{problem} {report}")
        if feature not in self._warned:
            self._warned.add(feature)
            effect = "Such values may come out wrong" if feature == names.SPECIAL_VALUES else "That is turned off"
            warnings.warn(f"{problem} {effect}. {report}", stacklevel=1)
        return False

    def sound_target(self, nest: Nest, target: Target) -> Target:
        """`target` without the faulty features that `nest`, which was made for it, uses."""
        return names.without(target, [each for each in names.used_by(nest, target) if not self.is_sound(each)])


_trusts: weakref.WeakKeyDictionary[Accelerator, Trust] = weakref.WeakKeyDictionary()


def trust_in(device: Accelerator) -> Trust:
    return _trusts.get(device) or _trusts.setdefault(device, Trust(device))
