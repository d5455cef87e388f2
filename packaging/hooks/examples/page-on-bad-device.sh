#!/usr/bin/env bash
# Posts {"text": "..."} to a chat or paging webhook when a device turns unhealthy or a hook fails.
# It needs curl, and WEBHOOK_URL in the service's environment, passed on by --hook-env=WEBHOOK_URL.
# shellcheck source=packaging/hooks/shell_lib.sh
source "${NODEPLUG_SHELL_LIB:-/usr/share/nodeplug/shell_lib.sh}"

__config__() {
  : "${WEBHOOK_URL:?set it for the service, and add --hook-env=WEBHOOK_URL}"
  cat <<'END'
configVersion: v1
nodeplug:
- events: [DeviceHealthChanged, HookFailed]
  jqFilter: .healthy != true
  queue: paging
settings:
  executionMinInterval: 1m
  executionBurst: 3
  executionTimeout: 30s
END
}

if [[ ${1-} == --config ]]; then
  __config__
else
  # One message for all that has happened since the last. The URL is a secret, so it is no argument.
  # shellcheck disable=SC2016 # The variable is jq's.
  context::global::jq --arg host "$HOSTNAME" '{text: map("\($host): \(.event.message)") | join("\n")}' |
    curl --silent --show-error --fail --output /dev/null --header 'Content-Type: application/json' --data-binary @- \
      --config <(printf 'url = "%s"\n' "$WEBHOOK_URL")
fi
