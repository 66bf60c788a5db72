#!/usr/bin/env bash
# Usage: pipelines/ray_cluster.sh head   HOST:PORT [ray start option ...]   on the first machine, which is HOST
#        pipelines/ray_cluster.sh worker HOST:PORT [ray start option ...]   on each of the others
#        pipelines/ray_cluster.sh train  HOST:PORT NODES CONFIG [key=value ...]   on any of them
# `head` and `worker` stay in the foreground; interrupt one to take its machine out of the cluster.
# Every machine needs the same environment and a shared file system. Ray runs code for whoever reaches its ports,
# so use a private network. Recent versions also need a token on every machine: `head` creates ~/.ray/auth_token
# if there is none. Unless the home folder is shared, copy it to the others, or set RAY_AUTH_TOKEN on all.
#   PYTHON         the interpreter that has vlrl and Ray (default: python)
#   WAIT_SECONDS   for the head, and for all NODES to join (default: 600)
set -euo pipefail

usage() {
    sed -n '2,4s/^# //p' "$0" >&2
    exit 2
}

[[ $# -ge 2 && $2 =~ ^.+:[0-9]+$ ]] || usage
role=$1 address=$2 host=${2%:*} port=${2##*:}
shift 2
python=${PYTHON:-python}
deadline=$((SECONDS + ${WAIT_SECONDS:-600}))
export RAY_worker_niceness=${RAY_worker_niceness:-0}  # at Ray's 15, any busy process starves the trainer
ray_start=("$python" -m ray.scripts.scripts start --block --disable-usage-stats)

wait_for_head() {
    until (: >"/dev/tcp/$host/$port") 2>/dev/null; do
        if ((SECONDS >= deadline)); then
            echo "$0: no Ray head at $address" >&2
            exit 1
        fi
        sleep 1
    done
}

wait_for_nodes() {
    "$python" - "$address" "$1" $((deadline - SECONDS)) <<'PYTHON'
import sys
import time

import ray

address, wanted, deadline = sys.argv[1], int(sys.argv[2]), time.monotonic() + int(sys.argv[3])
ray.init(address, logging_level="ERROR")
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"only {joined} of {wanted} nodes joined the cluster at {address}")
    time.sleep(1)
PYTHON
}

case $role in
head)
    # Older versions of Ray have no such command, and need no token.
    "$python" -m ray.scripts.scripts get-auth-token --generate >/dev/null || true
    exec "${ray_start[@]}" --head --node-ip-address "$host" --port "$port" --include-dashboard false "$@"
    ;;
worker)
    wait_for_head
    exec "${ray_start[@]}" --address "$address" "$@"
    ;;
train)
    [[ $# -ge 2 && $1 =~ ^[0-9]+$ ]] || usage
    wait_for_head
    wait_for_nodes "$1"  # vlrl counts the cluster's devices once, as it joins
    exec "$python" -m vlrl train "${@:2}" "placement.ray_address=$address"
    ;;
*)
    usage
    ;;
esac
