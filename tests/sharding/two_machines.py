"""Runs two ranks as if on two machines, over TCP, and kills one: make test-network

Each machine is a set of Linux namespaces, with a host name and one end of a virtual cable that leads nowhere else.
They are made here, need no privileges, and vanish with their processes. It needs util-linux and iproute2.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sharding.jobs import EXAMPLE, MPIEXEC, SCENARIOS, assert_ended_with_its_checkpoint, losses, run

NEW_MACHINE = ["unshare", "--net", "--uts", "--mount"]
NEAR, FAR = "192.0.2.1", "192.0.2.2"
GRADIENT_BYTES = 200 * 4 * (2 * 32 + 32 + 32 * 4 + 4)
"""Over all the example's steps."""


def set_up(prefix, name, address):
    """The machine needs a /sys of its own, where MPI looks for interfaces."""
    script = (
        f"hostname {name}; mount -t sysfs none /sys; "
        f"ip link set lo up; ip address add {address}/24 dev {name}; ip link set {name} up"
    )
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def bytes_received():
    return json.loads(subprocess.check_output(["ip", "-j", "-s", "link", "show", "near"]))[0]["stats64"]["rx"]["bytes"]


def check(folder, far_process):
    enter = ["nsenter", f"--target={far_process}", "--net", "--uts", "--mount", "--preserve-credentials"]
    subprocess.run(f"ip link add near type veth peer name far netns {far_process}".split(), check=True)
    set_up([], "near", NEAR)
    set_up(enter, "far", FAR)
    shell = folder / "remote-shell"  # Called as ssh is: -x HOST COMMAND.
    shell.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.join(enter)} sh -c "$*"\n')
    shell.chmod(0o700)

    def launch(*arguments, **environment):
        hosts = ["-launcher", "ssh", "-launcher-exec", shell, "-localhost", NEAR, "-hosts", f"{NEAR},{FAR}"]
        return run([MPIEXEC, *hosts, "-n", 2, sys.executable, *arguments], UCX_TLS="tcp,self", **environment)

    expected = losses(*run([sys.executable, EXAMPLE]))
    np.testing.assert_allclose(losses(*launch(EXAMPLE)), expected, 1e-3)
    assert bytes_received() > GRADIENT_BYTES
    print(f"The losses are those of one process, and {bytes_received():,} bytes came over the link.")

    status, printed = launch(SCENARIOS, "failing", folder, "kill")
    assert_ended_with_its_checkpoint(status, printed, folder)
    print(f"Killing the far rank ended the job with status {status}, and the checkpoint is whole.")


def main():
    if sys.argv[1:] != ["inside"]:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp(NEW_MACHINE[0], [*NEW_MACHINE, "--map-root-user", sys.executable, __file__, "inside"])
    # The far machine lasts for as long as its input is open.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*NEW_MACHINE, "sh", "-c", "echo; cat"], **pipes) as far, tempfile.TemporaryDirectory() as at:
        far.stdout.readline()
        check(Path(at), far.pid)


if __name__ == "__main__":
    main()
