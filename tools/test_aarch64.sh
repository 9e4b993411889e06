#!/usr/bin/env bash
# Runs pytest on AArch64 under qemu-user: conda-forge's AArch64 Python, AArch64 wheels and a cross-compiled core.
# It needs micromamba and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, and installs nothing
# on the system.
#
#     tools/test_aarch64.sh [pytest's arguments; by default tests/kernel]
set -euo pipefail
cd "$(dirname "$0")/.."

work=$PWD/.aarch64
root=$work/root
python=${PYTHON:-python3}

version=$(cat .python-version)

if [ ! -e "$root/bin/python$version" ]; then
    micromamba create --yes --quiet --prefix "$root" --platform linux-aarch64 --channel conda-forge "python=$version"
fi

if [ ! "$work/site" -nt pyproject.toml ]; then
    "$python" -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" |
        "$python" -m pip install --quiet --upgrade --target "$work/site" --python-version "$version" --only-binary :all: \
            --platform=manylinux{2014,_2_27,_2_28}_aarch64 --requirement /dev/stdin onnxruntime pytest pytest-timeout
fi

# The file name includes the architecture, so it coexists with the host's extension and Python prefers it.
"$python" -c "import runpy; runpy.run_path('csrc/build.py')['ffi'].emit_c_code('$work/core.c')"
aarch64-linux-gnu-gcc -std=c11 -O2 -pthread -shared -fPIC -Icsrc -I"$root/include/python$version" \
    "$work/core.c" csrc/*.c -o "kernelrt/_core.cpython-${version/./}-aarch64-linux-gnu.so"

# The devices are found through the entry points of the package as the host installed it.
mkdir -p "$work/site/kernelrt-0.dist-info"
"$python" -c "from importlib import metadata; print(metadata.distribution('kernelrt').read_text('entry_points.txt'))" \
    >"$work/site/kernelrt-0.dist-info/entry_points.txt"
echo "Name: kernelrt" >"$work/site/kernelrt-0.dist-info/METADATA"

# qemu looks for each file under the sysroot first. ONNX Runtime, the tests' oracle, crashes on an x86 /proc/cpuinfo.
sysroot=$work/sysroot
mkdir -p "$sysroot/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$sysroot/lib"
for ((core = 0; core < $(nproc --all); core++)); do
    printf 'processor\t: %d\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' $core
    printf 'CPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
done >"$sysroot/proc/cpuinfo"

PYTHONPATH=$work/site exec qemu-aarch64 -cpu neoverse-n1 -L "$sysroot" "$root/bin/python$version" \
    -m pytest -q "${@:-tests/kernel}"
