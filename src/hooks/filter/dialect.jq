# What jq has and jaq lacks, or does otherwise.

def IN(s): . as $x | any(s; . == $x);
def IN(source; s): any(source; IN(s));
def INDEX(source; key): reduce source as $row ({}; .[$row | key | tostring] = $row);
def INDEX(key): INDEX(.[]; key);
def leaf_paths: paths(scalars);

def _ltrimstr($x): ltrimstr($x);
def _rtrimstr($x): rtrimstr($x);
def _join($x): join($x);
def ltrimstr($x): if isstring then _ltrimstr($x) end;
def rtrimstr($x): if isstring then _rtrimstr($x) end;
def join($x): map(if . == null then "" end) | _join($x);

def _reverse: reverse;
def _base64d: @base64d;
def reverse: if . == null then [] else _reverse end;
def @base64d: tostring | . + ["", "", "==", "="][length % 4] | _base64d;
def @csv: map(if isstring then "\"" + (split("\"") | join("\"\"")) + "\"" end) | join(",");
def @tsv: map(if isstring then reduce ("\\", "\t", "\r", "\n") as $c (.; split($c) | join($c | tojson[1:-1])) end) | join("\t");

def from_entries:
  reduce .[] as $entry ({};
    . + ($entry | {(.key // .Key // .name // .Name | tostring): (if has("value") then .value else .Value end)}));
def with_entries(f): to_entries | map(f) | from_entries;

def _whole: if isnumber and . < 9e15 and . > -9e15 and . == floor then floor end;

def _with_room_for($key):
  if . == null then (if $key | isstring then {} else [] end) end
  | if isarray and ($key | isnumber) then . + [range(length; $key + 1) | null] end;
def setpath($path; $value):
  if $path == [] then $value else _with_room_for($path[0]) | .[$path[0]] |= setpath($path[1:]; $value) end;

# From the back, so that no removal moves an element that is yet to go.
def delpaths($paths):
  reduce ($paths | unique | reverse[]) as $path (.;
    if $path == [] then null
    elif getpath($path[:-1]) != null then getpath($path[:-1]) |= (.[$path[-1]]? |= empty)
    end);
def del(places): delpaths([path(places)]);

def _assign(places; $value): reduce path(places) as $path (.; setpath($path; $value));
def _modify(places; change):
  reduce path(places) as $path ([., []];
    [first(.[0] | getpath($path) | change)] as $new
    | if $new == [] then .[1] += [$path] else .[0] |= setpath($path; $new[0]) end)
  | .[1] as $gone | .[0] | delpaths($gone);
