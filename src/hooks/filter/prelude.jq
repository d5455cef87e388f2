# These definitions come before every filter.

# Further inputs would be the daemon's later questions.
def input: error("No more inputs");
def inputs: empty;

# jq 1.6 goes on to its next input after a halt, so the daemon would not learn of the error.
def halt_error: error(tostring);
def halt_error($code): halt_error;

# `|=` calls this. The one in jq 1.6 deletes or garbles a value if the update has `?` or `try`, and skips items of an
# array as it deletes others. This one does what later versions and shell-operator do.
def _modify(paths; update):
  reduce path(paths) as $path ({value: ., deleted: []};
    [first(.value | getpath($path) | update)] as $results
    | if $results == []
      then setpath(["deleted", (.deleted | length)]; $path)
      else setpath(["value"] + $path; $results[0])
      end)
  | .deleted as $deleted
  | .value
  | delpaths($deleted);

# jq's own would call its own `_modify`.
def map_values(update): .[] |= update;
