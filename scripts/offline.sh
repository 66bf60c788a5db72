#!/bin/sh
# Usage: scripts/offline.sh COMMAND [ARGUMENT...]
# Runs the command in a network namespace that has only loopback, since vLLM and Ray listen on every interface.
set -eu

export HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
PATH="$PATH:/usr/sbin:/sbin"

for flags in -n -rn; do
    if unshare "$flags" ip link set lo up 2>/dev/null; then
        exec unshare "$flags" sh -c 'ip link set lo up && exec "$@"' sh "$@"
    fi
done
echo "offline.sh: warning: no network namespace (it takes unshare, ip and permission); using the host's network" >&2
exec "$@"
