#!/usr/bin/env bash
# Installs Treadle as a user would, from a wheel and from a git URL, and runs the default model from each.
# From the wheel it also runs torch.compile.
# The wheel holds the working tree; the git URL gives the last commit.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
url=$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

# PATH holds git and nothing else, so neither installing nor running can find a compiler.
mkdir path
ln -s "$(command -v git)" path/git
without_compiler() { PATH="$work/path" "$@"; }

check() {
    local name=$1 requirement=$2 answer
    without_compiler "$name/bin/pip" install --quiet "$requirement"
    # An empty cache, so that this installation compiles every kernel itself.
    answer=$(TREADLE_CACHE_DIR="$work/$name/cache" without_compiler "$name/bin/treadle" generate \
        --max-tokens 16 "What is the capital of France?")
    if [[ $answer != *Paris* ]]; then
        echo "$name: expected an answer that names Paris, got: $answer" >&2
        exit 1
    fi
    echo "$name: $answer"
}

"$python" -m venv wheel
without_compiler wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
check wheel "$(echo dist/treadle-*.whl)[models,torch]"
TREADLE_CACHE_DIR="$work/wheel/cache" without_compiler wheel/bin/python -c '
import torch
layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8, requires_grad=True)
compiled = torch.compile(layer, backend="treadle", fullgraph=True, options={"fallback": False})
torch.testing.assert_close(*(torch.autograd.grad(each(x).sin().sum(), x) for each in (compiled, layer)))
print("wheel: torch.compile matches eager mode")'

"$python" -m venv git
# Older versions of pip refuse a named requirement whose URL has no host.
check git "treadle[models] @ git+file://localhost${url#file://}"
