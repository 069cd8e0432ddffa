"""Naming devices."""

from dataclasses import dataclass

from treadle.runtime.devices import backend_for, default_device
from treadle.runtime.program import lock
from treadle.support.settings import parse_device, settings


@dataclass(frozen=True)
class DeviceHandle:
    name: str

    def synchronize(self) -> None:
        """Waits for the device's work. Host devices finish theirs before a call returns; GPUs may not."""
        with lock:
            backend_for(self.name).synchronize()


class _Devices:
    """`Device.DEFAULT` names the default device, and `Device[name]` is a handle to one."""

    @property
    def DEFAULT(self) -> str:
        return resolve_device(None)

    def __getitem__(self, name: str) -> DeviceHandle:
        return DeviceHandle(parse_device(name))


Device = _Devices()


def resolve_device(name: str | None) -> str:
    return (settings().DEV or default_device()) if name is None else parse_device(name)
