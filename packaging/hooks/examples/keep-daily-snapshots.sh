#!/usr/bin/env bash
# Takes a snapshot each day of each of root's volume claims with the label `snapshots: daily`, and keeps the last seven.
# shellcheck source=packaging/hooks/shell_lib.sh
source "${NODEPLUG_SHELL_LIB:-/usr/share/nodeplug/shell_lib.sh}"

readonly KEPT=7

__config__() {
  # It runs each hour, so that a failure or some hours with the machine off costs no day.
  cat <<'END'
configVersion: v1
schedule:
- {name: daily, crontab: '17 * * * *', queue: snapshots, allowFailure: true}
END
}

# Takes a namespace and a claim. Prints the snapshots that this hook has taken of it, the oldest first.
our_snapshots() {
  nodeplug get volumesnapshots -o json | jq --arg namespace "$1" --arg claim "$2" --arg owner "$EUID" '
    [.items[] | select(.metadata.namespace == $namespace and .spec.source.persistentVolumeClaimName == $claim)
      | select(.metadata.annotations["nodeplug.local/owner"] == $owner and (.metadata.name | startswith($claim)))
      | (.metadata.name | ltrimstr($claim) | capture("^-daily-(?<day>[0-9]{8})-[0-9a-f]{8}$"))
        + {key: "\($namespace)/\(.metadata.name)", isTaken: (.status.creationTime != null), isReady: .status.readyToUse}]
    | sort_by(.day)'
}

# Takes a namespace and a claim.
take_and_prune() {
  local today snapshots suffix status=0
  today=$(date +%Y%m%d)
  snapshots=$(our_snapshots "$1" "$2") || return
  if ! jq -e --arg today "$today" 'any(.day == $today)' <<<"$snapshots" >/dev/null; then
    # A name that could be guessed could be taken by a member.
    suffix=$(od -An -N4 -tx4 /dev/urandom | tr -d ' ')
    # The daemon goes on with a slow snapshot by itself, so the next claim need not wait for it.
    nodeplug snapshot --timeout=10s "$1/$2" "$2-daily-$today-$suffix" || status=1
    snapshots=$(our_snapshots "$1" "$2") || return
  fi
  # One that an earlier day has failed to take would get the data of a later day, and push a good one out.
  jq -r --arg today "$today" --argjson kept $KEPT '
    map(select(.day < $today and (.isTaken or .isReady | not))) + map(select(.isReady))[:-$kept] | .[].key
  ' <<<"$snapshots" | xargs --no-run-if-empty nodeplug delete volumesnapshot || status=1
  return $status
}

__on_schedule::daily() {
  local claims namespace claim status=0
  # A member could not use or delete a snapshot of root's, and could fill the storage with such snapshots.
  claims=$(nodeplug get pvc -o json | jq -r --arg owner "$EUID" '
    .items[] | select(.status.phase == "Bound") | .metadata | select(.labels.snapshots == "daily")
    | select((.annotations["nodeplug.local/owner"] // $owner) == $owner) | "\(.namespace) \(.name)"')
  while read -r namespace claim; do
    # A claim that fails does not keep the others from their snapshots.
    [[ -z $claim ]] || take_and_prune "$namespace" "$claim" || status=1
  done <<<"$claims"
  return $status
}

hook::run "$@"
