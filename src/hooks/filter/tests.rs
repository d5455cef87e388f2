use std::io::Write;
use std::process::Command;

use proptest::prelude::*;
use serde_json::json;

use super::*;

/// What hooks use, and what other engines are known to do differently.
const FILTERS: [&str; 44] = [
    ".",
    "# only a comment",
    ".[] |= tojson",
    "(.. | numbers) += 1",
    "map_values([.])",
    ".a.b",
    ".[]",
    "..",
    "empty",
    "[.[]?] | length # a comment",
    "{a, b: [.b]}",
    r#".a.labels.x = "y""#,
    ".a |= empty",
    ".b[1:] = [9]",
    "del(.a.b, .c[0])",
    r#"setpath(["c", 1]; 1)"#,
    "[paths], [paths(scalars)]",
    "[tostream] | fromstream(.[])",
    "to_entries | from_entries",
    "with_entries(select(.value != null))",
    ".[] | tonumber",
    r#"[.[] | try fromjson catch "no"]"#,
    ".[] | tojson, tostring",
    r#".[] | numbers | "\(. * 1000)m", . / 3, floor"#,
    r#".[] | strings | capture("(?<n>[0-9]+)(?<unit>Gi)?")"#,
    r#"[.[] | strings | match("(v)?([0-9]+)").captures[].string]"#,
    r#".[] | strings | test("(?<!v)1"), sub("(?<d>[0-9])"; "<\(.d)>"), ascii_downcase, explode"#,
    r#".a[:2], (.b | index("x"))"#,
    r#".[] | ltrimstr("v")"#,
    "[.[]] | sort, unique, min, group_by(type)",
    "[.[] | scalars] | @csv, @tsv, @sh, @base64, @uri",
    r#"[.[]] | join("-")"#,
    ".a // .b // 0",
    ".a + .b",
    ".a * .b",
    ".a as [$x] ?// $x | $x",
    "reduce .[] as $x (0; . + ($x | length))",
    "first(.[]), [limit(2; ..)]",
    "label $out | .[] | if . == null then break $out else . end",
    "def f: [.]; .a | f | f",
    r#"1, error("no"), 2"#,
    "error({a})",
    "[inputs]",
    "$ENV.TEAM, env.HOME",
];

fn environment() -> Environment {
    let path = std::env::var_os("PATH").unwrap();
    [("PATH".into(), path), ("TEAM".into(), "storage".into())].into_iter().collect()
}

/// Runs the filter as its author would. `None` stands for a failure.
fn by_hand(filter: &str, input: &Value) -> Option<Value> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    writeln!(file, "{input}").unwrap();
    let jq =
        Command::new("jq").env_clear().envs(environment()).arg(filter).arg(file.path()).output().unwrap();
    let outputs = serde_json::Deserializer::from_slice(&jq.stdout).into_iter().map(Result::unwrap);
    let mut outputs: Vec<Value> = outputs.collect();
    jq.status
        .success()
        .then(|| if outputs.len() > 1 { outputs.into() } else { outputs.pop().unwrap_or_default() })
}

fn objects() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-40..40).prop_map(|tenths| Value::from(f64::from(tenths) / 10.0)),
        r#"v?[0-9]{1,2}(Gi|m|\.5)?|[xé"\n😀]{0,3}|\{"a":1\}x?"#.prop_map(Value::from),
    ];
    let object = |value| prop::collection::btree_map("[abc]", value, 0..4).prop_map(Value::from_iter);
    object(
        scalar
            .prop_recursive(2, 8, 3, move |inner| {
                prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
            })
            .boxed(),
    )
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(1))]

    /// One process answers for all of a filter's objects, so a failure must leave nothing behind.
    #[test]
    fn a_filter_gives_what_jq_gives(objects in prop::collection::vec(objects(), 4 * FILTERS.len()).no_shrink()) {
        let mut filters = Filters::new(environment());
        for (filter, objects) in FILTERS.iter().zip(objects.chunks(4)) {
            for object in objects {
                let ours = filters.apply(filter, &object.to_string()).map_err(|error| error.to_string());
                prop_assert_eq!(ours.clone().ok(), by_hand(filter, object), "{} on {}: {:?}", filter, object, ours);
            }
        }
    }
}

#[test]
fn results_are_those_of_shell_operator_with_every_version_of_jq() {
    let mut filters = Filters::new(environment());
    for (filter, input, want) in [
        (r#"try tonumber catch "no""#, r#""500m""#, json!("no")),
        (r#"try fromjson catch "no""#, r#""{} and more""#, json!("no")),
        (r#"capture("(?<n>[0-9]+)(?<unit>Gi)?")"#, r#""12""#, json!({"n": "12", "unit": null})),
        (r#""\(tonumber * 1000)m""#, r#""0.5""#, json!("500m")),
        (r#".a[:2], (.a | index("b"))"#, "{}", json!([null, null])),
        (".a\r\n| . + 1 # a comment\r\n", "{\n\"a\": 1\n}", json!(2)),
        ("1, halt, 2", "{}", json!(1)),
        ("1, halt, 2", "[]", json!(1)),
        (r#""end", {error: 1}"#, "{}", json!(["end", {"error": 1}])),
        ("$ENV.TEAM", "{}", json!("storage")),
        (".n |= (tonumber? // 0)", r#"{"n": "3"}"#, json!({"n": 3})),
        (".n |= try tonumber catch 0", r#"{"n": "3"}"#, json!({"n": 3})),
        (".[] |= try tonumber catch .", r#"["3"]"#, json!([3])),
        (".[] |= select(. > 2)", "[1, 2, 3, 4]", json!([3, 4])),
        ("map_values(tonumber? // .)", r#"{"a": "3", "b": "x"}"#, json!({"a": 3, "b": "x"})),
        (".a += 1 | .b //= 2 | .c |= (1, 2)", r#"{"a": 1}"#, json!({"a": 2, "b": 2, "c": 1})),
    ] {
        assert_eq!(filters.apply(filter, input).unwrap(), want, "{filter}");
    }
}

#[test]
fn a_failure_says_why_and_spoils_no_later_result() {
    let mut filters = Filters::new(environment());
    for (failure, words, is_down) in [
        (r#"error("no")"#, "failed: no", false),
        ("input", "failed: No more inputs", false),
        (r#""stop" | halt_error(2)"#, "failed: stop", false),
        (r#"range(9) | "x" * 1000000"#, "more than 4 MiB", false),
        ("reduce range(200) as $_ (1; [.])", "cannot be read", false),
        (r#"reduce range(40) as $_ ("x"; . + .)"#, "ran out of memory", true),
    ] {
        let filter = format!("if .a then {failure} else 7 end");
        let error = filters.apply(&filter, r#"{"a": true}"#).unwrap_err().to_string();
        assert!(error.contains(words) && filters.is_down() == is_down, "{failure}: {error}");
        assert_eq!(filters.apply(&filter, "{}").unwrap(), json!(7));
    }
}

#[test]
fn only_a_whole_expression_compiles() {
    let mut filters = Filters::new(environment());
    for (filter, words) in [
        (r#""hunter2" | nothing"#, "nothing/0 is not defined"),
        ("1) | (2", "syntax error"),
        ("1; def f: 2", "syntax error"),
        (r#"import "a" as a; ."#, "module"),
    ] {
        let error = filters.check(filter).unwrap_err().to_string();
        assert!(error.starts_with("does not compile") && error.contains(words), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
    let without_jq = [("PATH".into(), "/nowhere".into())].into_iter().collect();
    assert!(Filters::new(without_jq).check(".").unwrap_err().to_string().contains("install jq"));
}

#[test]
fn a_patch_keeps_the_numbers_that_it_leaves_alone() {
    let object = json!({"ids": [9_007_199_254_740_993_i64, i64::MAX], "ratio": 1.0, "replicas": 1});
    let mut patched = Filters::new(environment()).apply(".replicas += 1", &object.to_string()).unwrap();
    restore_numbers(&mut patched, &object);
    assert_eq!(patched, json!({"ids": object["ids"], "ratio": 1.0, "replicas": 2}));
}
