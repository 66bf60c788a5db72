#!/bin/sh
# Builds a wheel, installs it with no extras outside the checkout, and runs the whole quick start from it.
set -eu
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m build --outdir "$scratch/dist" . >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
.venv/bin/python -m venv "$scratch/venv"
# With no compiler, as on a bare machine.
CC=false CXX=false "$scratch/venv/bin/python" -m pip install --quiet "$scratch"/dist/*.whl
CC=false CXX=false .venv/bin/python benchmarks/quickstart.py --seeds 42 --command "$scratch/venv/bin/vlrl"
