"""Naming devices."""

from dataclasses import dataclass

from treadle.support.settings import parse_device, settings


@dataclass(frozen=True)
class DeviceHandle:
    name: str

    def synchronize(self) -> None:
        """Waits for the device's work. Host devices finish theirs before a call returns, so this returns at once."""


class _Devices:
    """`Device.DEFAULT` names the default device, and `Device[name]` is a handle to one."""

    @property
    def DEFAULT(self) -> str:
        return settings().DEV

    def __getitem__(self, name: str) -> DeviceHandle:
        return DeviceHandle(parse_device(name))


Device = _Devices()


def resolve_device(name: str | None) -> str:
    return settings().DEV if name is None else parse_device(name)
