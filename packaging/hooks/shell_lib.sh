# shellcheck shell=bash
# For hooks in bash, with the functions that shell-operator's hooks expect. It needs jq. The manual's hooks.md
# describes them.

set -o errexit -o errtrace -o nounset -o pipefail
shopt -s inherit_errexit failglob
trap 'printf "%s, line %d: exit status %d\n" "${BASH_SOURCE[0]}" "$LINENO" "$?" >&2' ERR

# Prints the configuration, or gives each context to the most specific handler that the hook defines.
hook::run() {
  if [[ ${1-} == --config ]]; then
    __config__
    exit
  fi
  local _count _index _names
  _count=$(context::global::jq length)
  for ((_index = 0; _index < _count; _index++)); do
    export BINDING_CONTEXT_CURRENT_INDEX=$_index
    _names=$(hook::_binding_and_handlers)
    eval "set -- $_names"
    export BINDING_CONTEXT_CURRENT_BINDING=$1
    hook::_call_first "${@:2}"
  done
}

# Quoted for the shell.
hook::_binding_and_handlers() {
  # shellcheck disable=SC2016 # The variables are jq's.
  context::jq --raw-output '
    (.binding // "unknown") as $binding
    | def on($kind; details): (details | "__on_\($kind)::\($binding)::\(.)"), "__on_\($kind)::\($binding)";
    [ $binding,
      if $binding == "onStartup" then "__on_startup"
      elif .type == "NodeplugEvent" then on("nodeplug"; .event.type)
      elif .type == "Group" then "__on_group::\(.groupName)"
      elif .type == "Synchronization" then on("kubernetes"; "synchronization")
      elif .type == "Event" then
        on("kubernetes"; .watchEvent | ascii_downcase, (select(. != "Deleted") | "added_or_modified"))
      elif .type == "Conversion" then on("conversion"; "\(.fromVersion)::\(.toVersion)" | gsub("/"; "."))
      elif .type | IN("Schedule", "Validating", "Mutating") then on(.type | ascii_downcase; empty)
      else empty end,
      "__main__" ]
    | @sh'
}

hook::_call_first() {
  local _handler
  for _handler; do
    if declare -F -- "$_handler" >/dev/null; then
      ("$_handler")
      return
    fi
  done
  printf 'the hook has no handler for this context; define one of: %s\n' "$*" >&2
  exit 1
}

# Runs jq on the array of all contexts.
context::global::jq() {
  jq "$@" <"$BINDING_CONTEXT_PATH"
}

# Runs jq on the current context.
context::jq() {
  context::global::jq ".[$BINDING_CONTEXT_CURRENT_INDEX]" | jq "$@"
}

# Takes a path such as event.devices.0.id or labels."example.com/zone", after an optional --required.
context::get() {
  if [[ ${1-} == --required ]]; then
    shift
    if ! context::has "${1-}"; then
      printf 'the context has no %s\n' "${1-}" >&2
      return 1
    fi
  fi
  context::jq --raw-output "$(context::_filter "${1-}")"
}

# shellcheck disable=SC2016 # The variable is jq's.
context::has() { context::_holds "try (path($(context::_filter "${1-}")) as "'$p | getpath($p[:-1]) | has($p[-1])) catch false'; }
context::is_true() { context::_holds "$(context::_filter "${1-}") == true"; }
context::is_false() { context::_holds "$(context::_filter "${1-}") == false"; }
context::is_null() { context::_holds "$(context::_filter "${1-}") == null"; }

context::_holds() {
  [[ $(context::jq "$1") == true ]]
}

# Turns a path into a jq filter. From the first step that is no plain key or index, the rest is left to jq.
context::_filter() {
  local rest=${1#.} filter=.
  local step='^(([0-9]+)|([[:alnum:]_/-]+)|"([^"]*)"|'\''([^'\''"]*)'\'')(\.|$)'
  while [[ $rest =~ $step ]]; do
    filter+="[${BASH_REMATCH[2]:-\"${BASH_REMATCH[3]}${BASH_REMATCH[4]}${BASH_REMATCH[5]}\"}]"
    rest=${rest:${#BASH_REMATCH[0]}}
  done
  printf '%s\n' "$filter${rest:+ | .${rest//\'/\"}}"
}
