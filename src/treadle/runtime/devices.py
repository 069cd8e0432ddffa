"""What each device compiles for."""

from treadle.kernel.target import GPUS, Target, target_for
from treadle.support.settings import Settings


def backend_of(device: str) -> str:
    return device.partition(":")[0]


def target_of(device: str, settings: Settings) -> Target:
    """TARGET counts for the devices that could run it; SIM runs any."""
    is_foreign = backend_of(device) == "CPU" and settings.TARGET in GPUS
    return target_for("host" if is_foreign else settings.TARGET, settings.THREADS)
