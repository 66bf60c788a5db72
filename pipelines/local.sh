#!/usr/bin/env bash
# Usage: pipelines/local.sh CONFIG [key=value ...]
# Trains on this machine. If the config's engine is vllm_server, this also starts the server, and stops it at the end.
#   TRAIN_GPUS, SERVER_GPUS   the GPUs of each, as in 0,1,2,3. A server on GPUs needs both
#   PYTHON                    the interpreter that has vlrl (default: python)
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 CONFIG [key=value ...]" >&2
    exit 2
fi
python=${PYTHON:-python}

settings=$("$python" - "$@" <<'PYTHON'
import sys
from vlrl import UserError
from vlrl.config import load_config

try:
    config = load_config(sys.argv[1], sys.argv[2:])
except UserError as error:
    print(f"vlrl: {error}", file=sys.stderr)
    sys.exit(2)
print(config.rollout.engine, config.placement.device)
PYTHON
)
read -r engine device <<<"$settings"
train=(env ${TRAIN_GPUS:+"CUDA_VISIBLE_DEVICES=$TRAIN_GPUS"} "$python" -m vlrl train "$@")
[[ $engine == vllm_server ]] || exec "${train[@]}"

if [[ $device != cpu && (-z ${TRAIN_GPUS:-} || -z ${SERVER_GPUS:-}) ]]; then
    echo "$0: the server needs GPUs of its own; set TRAIN_GPUS and SERVER_GPUS, as in 0,1,2 and 3" >&2
    exit 2
fi
env ${SERVER_GPUS:+"CUDA_VISIBLE_DEVICES=$SERVER_GPUS"} "$python" -m vlrl serve "$@" &
server=$!
"${train[@]}" &  # waits for the server by itself
trainer=$!

# The trainer goes first: on a signal it saves a checkpoint.
stop() {
    for process in "$trainer" "$server"; do
        kill "$process" 2>/dev/null || true
        wait "$process" || true
    done
}
trap stop EXIT

while kill -0 "$trainer" 2>/dev/null; do
    if ! kill -0 "$server" 2>/dev/null; then
        echo "$0: the server has ended; its messages are above" >&2
        exit 1
    fi
    sleep 1
done
wait "$trainer"
