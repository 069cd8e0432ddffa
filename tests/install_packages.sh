#!/bin/sh
# Installs the Debian packages that a make target needs and this machine lacks: `install_packages.sh test`.
# If it cannot, it prints the command and still succeeds, since most of the target's work does not need them.
set -eu
target=${1:?name a make target, such as test}
python=${PYTHON:-python3}
missing=""

# need TARGETS PACKAGE CHECK...: those targets need the package, unless the check succeeds.
need() {
    case ",$1," in *",$target,"*) ;; *) return 0 ;; esac
    package=$2
    shift 2
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

need test,bench,test-wine python3-venv    "$python" -c "import ensurepip"
need test,bench g++             command -v g++           # For generated CUDA C, llama.cpp and torch.compile.
need test       chromium        command -v chromium      # For the viewer's page.
need test       chromium-driver command -v chromedriver
need test       mesa-vulkan-drivers ls /usr/share/vulkan/icd.d/lvp_icd.*  # For WEBGPU without a GPU.
need test       qemu-user       command -v qemu-aarch64  # These three are for generated ARM code.
need test       binutils-aarch64-linux-gnu command -v aarch64-linux-gnu-ld
need test       libc6-dev-arm64-cross      ls /usr/aarch64-linux-gnu/lib/crt1.o
need test,bench nodejs          command -v node          # For exports to WebAssembly.
need test-wine  wine            command -v wine
need test-wine  wine64          ls /usr/lib/wine/wine64
need bench      npm             command -v npm           # For onnxruntime-web.
need bench      clang           command -v clang         # For tinygrad.

[ -n "$missing" ] || exit 0
install="apt-get install -y --no-install-recommends$missing"

give_up() {
    echo "make $target needs these Debian packages, or their equivalents:$missing" >&2
    echo "They were not installed, because $1. What needs them will fail until you run:" >&2
    echo "    ${as_root}apt-get update && $as_root$install" >&2
    exit 0
}

as_root="sudo "
[ "$(id -u)" != 0 ] || as_root=""
command -v apt-get >/dev/null || give_up "there is no apt-get"
[ -z "$as_root" ] || sudo -n true 2>/dev/null || give_up "that takes root, or sudo without a password"

echo "Installing$missing"
# One unreachable source fails the update, although the others may have the packages.
${as_root}apt-get update -qq || true
${as_root}env DEBIAN_FRONTEND=noninteractive $install -qq || give_up "apt-get failed"
