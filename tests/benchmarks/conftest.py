"""The benchmarks are not installed with the package, so they are imported from the repository's root."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
