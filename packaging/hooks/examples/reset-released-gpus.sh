#!/usr/bin/env bash
# Resets each NVIDIA GPU between one user and the next. No one gets a GPU until its reset has succeeded.
# It is for whole GPUs: a reset would hit the other users of one that is shared.
# shellcheck source=packaging/hooks/shell_lib.sh
source "${NODEPLUG_SHELL_LIB:-/usr/share/nodeplug/shell_lib.sh}"

__config__() {
  cat <<'END'
configVersion: v1
nodeplug:
- name: reset
  events: [GrantReleased]
  jqFilter: '[.devices[] | select(.resource == "nvidia.com/gpu") | .id] | select(length > 0)'
  queue: reset
  blocking: true
END
}

__on_nodeplug::reset() {
  local ids
  ids=$(context::jq --raw-output '.filterResult | join(",")')
  nvidia-smi --gpu-reset --id="$ids"
}

hook::run "$@"
