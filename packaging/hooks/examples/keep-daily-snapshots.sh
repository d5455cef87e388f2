#!/usr/bin/env bash
# Takes a snapshot each day of every volume claim with the label `snapshots: daily`, and keeps the last seven.
# shellcheck source=packaging/hooks/shell_lib.sh
source "${NODEPLUG_SHELL_LIB:-/usr/share/nodeplug/shell_lib.sh}"

readonly KEPT=7

__config__() {
  # It runs each hour, so that a failure or some hours with the machine off costs no day. A name is taken only once.
  cat <<'END'
configVersion: v1
schedule:
- {name: daily, crontab: '17 * * * *', queue: snapshots, allowFailure: true}
END
}

# Takes a namespace and a claim. Prints the snapshots that this hook has taken of it, without the newest that are ready.
outdated() {
  nodeplug get volumesnapshots -o json | jq -r --arg namespace "$1" --arg claim "$2" --arg owner "$EUID" --argjson kept $KEPT '
    [.items[] | select(.metadata.namespace == $namespace and .spec.source.persistentVolumeClaimName == $claim)
      | select(.metadata.annotations["nodeplug.local/owner"] == $owner and .status.readyToUse)
      | .metadata.name | select(startswith($claim) and (ltrimstr($claim) | test("^-daily-[0-9]{8}$")))]
    | sort | .[:-$kept][] | "\($namespace)/\(.)"'
}

# Nothing is deleted unless today's snapshot is ready.
take_and_prune() {
  nodeplug snapshot "$1/$2" "$2-daily-$(date +%Y%m%d)" &&
    outdated "$1" "$2" | xargs --no-run-if-empty nodeplug delete volumesnapshot
}

__on_schedule::daily() {
  local claims namespace claim status=0
  claims=$(nodeplug get pvc -o json |
    jq -r '.items[] | select(.status.phase == "Bound") | .metadata | select(.labels.snapshots == "daily") | "\(.namespace) \(.name)"')
  while read -r namespace claim; do
    # A claim that fails does not keep the others from their snapshots.
    [[ -z $claim ]] || take_and_prune "$namespace" "$claim" || status=1
  done <<<"$claims"
  return $status
}

hook::run "$@"
