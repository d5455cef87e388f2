#!/usr/bin/env bash
# Counts the devices that each user acquires, and shows each minute how many they hold, at /metrics/hooks.
# shellcheck source=packaging/hooks/shell_lib.sh
source "${NODEPLUG_SHELL_LIB:-/usr/share/nodeplug/shell_lib.sh}"

__config__() {
  cat <<'END'
configVersion: v1
schedule:
- {name: held, crontab: '* * * * *', queue: metrics, allowFailure: true}
nodeplug:
- {name: acquired, events: [GrantAcquired], queue: metrics}
END
}

__on_nodeplug::acquired() {
  # shellcheck disable=SC2016 # The variable is jq's.
  context::jq '.event | .user as $user | .devices[]
    | {name: "devices_acquired_total", action: "add", value: 1, labels: {$user, resource}}' >>"$METRICS_PATH"
}

__on_schedule::held() {
  # The expiry removes the series of users who hold nothing any more.
  # shellcheck disable=SC2016
  nodeplug get grants -o json | jq '{group: "held", action: "expire"},
    ([.items[] | .user as $user | .devices[] | {$user, resource}] | group_by(.)[]
      | {group: "held", name: "devices_held", action: "set", value: length, labels: .[0]})' >>"$METRICS_PATH"
}

hook::run "$@"
