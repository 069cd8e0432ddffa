"""A fork copies one thread only, so the child must inherit no lock that another thread holds."""

import functools
import os
import sys
import threading
from typing import Any


def hold_across_forks(lock: Any) -> None:
    """Has each fork wait for `lock`. Locks are taken in the reverse order of these calls."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _renew_property_locks() -> None:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("treadle.")]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):  # There each cached_property has one lock for all its instances.
    os.register_at_fork(after_in_child=_renew_property_locks)
