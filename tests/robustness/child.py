"""Running a script in a process of its own, for tests that fork, are killed or change the process's limits."""

import os
import subprocess
import sys
import textwrap

PRELUDE = "import os, sys, threading, time\nimport numpy as np\nimport treadle as td\nfrom treadle import Tensor\n"


def run_child(script, *arguments, status=0, **environment):
    """The words that `script` printed."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)
    assert result.returncode == status, result.stderr
    return result.stdout.split()
