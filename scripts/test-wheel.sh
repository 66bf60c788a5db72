#!/bin/sh
# Builds a wheel, installs it with no extras outside the checkout, and runs the whole quick start from it.
set -eu
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
cp -R pyproject.toml README.md vlrl benchmarks "$scratch/source"
cd "$scratch"
export CC=false CXX=false OMP_NUM_THREADS=1 # no compiler, as on a bare machine
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -r source/vlrl
venv/bin/pip install --quiet --no-compile dist/*.whl
venv/bin/python source/benchmarks/quickstart.py --seeds 42 --command "$scratch/venv/bin/vlrl"
