"""The set-up of `make test`, on a PATH that holds only stand-ins, so that nothing is really installed."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INSTALL = "apt-get install -y --no-install-recommends"
LOGS = 'echo "${0##*/} $*" >> "$LOG"'
SUDO = f'[ "$1" = -n ] && exit 0; {LOGS}; exec "$@"'
USER = {"id": "echo 1000"}
MACHINE = {"id": "echo 0", "apt-get": LOGS, "python3": "", "g++": "", "chromium": "", "chromedriver": ""}
MACHINE |= {"qemu-aarch64": "", "aarch64-linux-gnu-ld": "", "ls": "", "node": "", "npm": ""}


@pytest.fixture
def set_up(tmp_path):
    """Runs the script where each program is a line of shell, or None if absent. Returns its errors, and the calls."""

    def run(changes, target="test"):
        for name, body in (MACHINE | changes).items():
            if body is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        (tmp_path / "env").symlink_to(shutil.which("env"))
        log = tmp_path / "log"
        log.touch()
        command, environment = [ROOT / "tests/install_packages.sh", target], {"PATH": str(tmp_path), "LOG": str(log)}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return process.stderr, log.read_text().splitlines()

    return run


def test_a_machine_that_has_everything_is_left_alone(set_up):
    assert set_up({}) == ("", [])


@pytest.mark.parametrize(
    ("changes", "target", "packages"),
    [
        ({"g++": None, "chromedriver": None}, "test", "g++ chromium-driver"),
        ({"python3": "exit 1"}, "test", "python3-venv"),
        ({"chromium": None}, "bench", "clang"),
    ],
)
def test_root_installs_only_what_the_target_lacks(set_up, changes, target, packages):
    assert set_up(changes, target) == ("", ["apt-get update -qq", f"{INSTALL} {packages} -qq"])


def test_a_user_installs_through_sudo(set_up):
    errors, calls = set_up(USER | {"sudo": SUDO, "chromium": None})
    assert errors == ""
    assert [call.split()[0] for call in calls] == ["sudo", "apt-get"] * 2
    assert calls[-1] == f"{INSTALL} chromium -qq"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({}, "takes root"), ({"sudo": "exit 1"}, "takes root"), ({"sudo": SUDO, "apt-get": None}, "no apt-get")],
)
def test_a_user_who_may_not_install_is_given_the_command(set_up, changes, cause):
    errors, calls = set_up(USER | {"chromium": None} | changes)
    assert calls == []
    assert cause in errors
    assert f"sudo apt-get update && sudo {INSTALL} chromium\n" in errors


def test_a_failed_install_is_reported(set_up):
    errors, _ = set_up({"chromium": None, "apt-get": "exit 100"})
    assert "apt-get failed" in errors
    assert f"  apt-get update && {INSTALL} chromium\n" in errors


def test_make_test_starts_with_the_packages():
    command = ["make", "--dry-run", "--always-make", "--no-print-directory", "test"]
    steps = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert steps[0].endswith("tests/install_packages.sh test")
    assert "pytest" in steps[-1]
