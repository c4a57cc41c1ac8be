#!/usr/bin/env bash
# Unpacks the unmodified MegaBlocks Python package into .cache/megablocks for the tests, with the `python`
# on PATH. Installing it would compile CUDA; tests/megablocks_cpu stands in for that part.
set -euo pipefail
version=0.10.0
target="$(cd "$(dirname "$0")/.." && pwd)/.cache/megablocks"
[ -f "$target/complete-$version" ] && exit 0

rm -rf "$target"
mkdir -p "$target"
pip=(python -m pip --disable-pip-version-check --quiet)
# Its setup.py asks a GPU for its architecture unless it is told one.
TORCH_CUDA_ARCH_LIST=9.0 "${pip[@]}" download --no-deps --no-build-isolation --dest "$target" "megablocks==$version"
tar -xzf "$target/megablocks-$version.tar.gz" -C "$target" --strip-components=1 "megablocks-$version/megablocks"
"${pip[@]}" install --no-deps --no-build-isolation --target "$target" stanford-stk==0.7.1
touch "$target/complete-$version"
