#!/bin/sh
# Runs Qwen3.5's token step through flash-linear-attention's real kernel, in Triton's interpreter on a CPU.
# The package stays out of .venv's own, since transformers would import it in every other test.
set -eu
cd "$(dirname "$0")/.."

[ -d .venv/fla/fla ] || .venv/bin/python -m pip install --quiet --no-deps --target .venv/fla fla-core einops
export PYTHONPATH="$PWD:$PWD/.venv/fla" TRITON_INTERPRET=1 OMP_NUM_THREADS=1
.venv/bin/python -m pytest tests/parity/test_recurrence.py::test_flash_linear_attentions_token_steps_match_transformers
