"""Naming devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from treadle.ir.sharding import group_of, is_distributed, is_group, members, own_members
from treadle.runtime.devices import backend_for, default_device
from treadle.runtime.distributed.world import own_rank, rank_devices
from treadle.support.errors import DeviceError
from treadle.support.settings import parse_device, settings

DeviceLike: TypeAlias = str | Sequence[str]
"""A device's name, or those of a group."""


@dataclass(frozen=True)
class DeviceHandle:
    name: str

    def synchronize(self) -> None:
        """Waits for the device's work. Host devices finish theirs before a call returns; GPUs may not."""
        for backend in map(backend_for, own_members(self.name, own_rank()).values()):
            with backend.lock:
                backend.synchronize()


class _Devices:
    """`Device.DEFAULT` names the default device, and `Device[name]` is a handle to one."""

    @property
    def DEFAULT(self) -> str:
        """The setting `DEV`, or else CUDA where that is usable, or else CPU."""
        return resolve_device(None)

    def __getitem__(self, name: DeviceLike) -> DeviceHandle:
        return DeviceHandle(resolve_device(name))


Device = _Devices()


def _group(names: Sequence[str]) -> str:
    if any(is_distributed(str(name)) for name in names):
        if tuple(names) != rank_devices():
            raise DeviceError(f"a group across ranks must be what td.distributed.init() returns, got {tuple(names)}.")
        return group_of(names)
    devices = [*map(parse_device, names)]
    if not devices or len(set(devices)) < len(devices):
        raise DeviceError(f"a group needs one or more devices, each once, got {tuple(devices)}.")
    return group_of(devices)


def resolve_device(name: DeviceLike | None) -> str:
    """The name that values use. The device of one rank stands for this rank's own, since all ranks get each value."""
    if name is None:
        return default_device(settings().DEV)
    if isinstance(name, tuple | list):
        return _group(name)
    if isinstance(name, str) and name and is_group(name):
        return _group(members(name))
    if name in rank_devices():
        return own_members(group_of(rank_devices()), own_rank())[own_rank()]
    return parse_device(name)
