#!/bin/sh
# Installs Treadle in another system's Python under build/, and runs pytest there with the other arguments:
#     other_system.sh wine tests/tensor
#     other_system.sh arm tests/kernel/test_opts.py
set -eu
system=${1:?name a system: wine or arm}
shift
root=$PWD/build/$system
pip=${PIP:-.venv/bin/pip}
command -v micromamba >/dev/null || { echo "This needs micromamba, to fetch conda-forge's Python." >&2; exit 1; }

case $system in
wine)
    packages=$root/Lib/site-packages wheels="--platform win_amd64"
    export WINEPREFIX="$root/prefix" WINEDEBUG=-all
    export KMP_AFFINITY=disabled  # PyTorch would ask for NUMA nodes, which Wine does not tell.
    [ -d "$root" ] || {
        CONDA_OVERRIDE_WIN=10 micromamba create -qy -p "$root" --platform win-64 -c conda-forge python=3.12 ucrt vc14_runtime
        WINEDLLOVERRIDES="mscoree=;mshtml=" wine wineboot --init
    }
    # safetensors takes random numbers from a library that Wine 8 lacks. An older one has the same function.
    zig() { "$(dirname "$pip")/python" -m ziglang "$@"; }
    zig clang --target=x86_64-pc-windows-msvc -c -x c /dev/null -o "$root/empty.obj"
    zig lld-link /dll /noentry /export:ProcessPrng=advapi32.SystemFunction036 "$root/empty.obj" "/out:$root/bcryptprimitives.dll"
    # Wine 8 lacks parts of the C and C++ libraries that NumPy and PyTorch call, and of WMI, which Python can do without.
    # Its Python also fails on standard streams that are not pipes.
    python() {
        { true | WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;wbemprox=;winedbg.exe=" wine "$root/python.exe" "$@" 2>&1 && echo 0 >"$root/status" || echo 1 >"$root/status"; } | cat
        return "$(cat "$root/status")"
    }
    ;;
arm)
    packages=$root/lib/python3.12/site-packages
    wheels="--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64"
    [ -d "$root" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create -qy -p "$root" --platform linux-aarch64 -c conda-forge python=3.12 libstdcxx
    python() { qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$root/bin/python3.12" "$@"; }
    ;;
esac

install() { $pip install --quiet --no-compile --target "$packages" $wheels --python-version 3.12 --only-binary :all: "$@"; }
$pip wheel --quiet --no-deps --wheel-dir "$root/wheel" .
[ -d "$packages/pytest" ] || {
    install "$root"/wheel/*.whl pytest pytest-xdist hypothesis mpmath gguf colorama filelock sympy networkx jinja2 fsspec typing_extensions
    # pip would add what PyTorch needs on this machine's system, and its build for ARM Linux needs CUDA's libraries.
    [ "$system" = arm ] || install --no-deps torch==2.13.0
}
install --upgrade --no-deps "$root"/wheel/*.whl

# One step of the demo takes minutes under qemu.
[ "$system" = arm ] || python -m treadle demo --seconds 20
python -m pytest -q -p no:cacheprovider -m "not long" "$@"
