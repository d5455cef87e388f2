use super::rules::{MAX_BINDINGS, MAX_NAME_BYTES};
use super::*;
use crate::base::error::Invalid;
use crate::base::testing::{is_readable, mangled, mangled_values};

fn v1(rest: &str) -> Result<Config, Invalid> {
    Config::parse(format!("configVersion: v1\n{rest}").as_bytes())
}

fn summary(config: &Config) -> Vec<String> {
    let line = |it: &Arc<Binding>| format!("{} {} {} {}", it.kind(), it.name, it.queue, it.allow_failure);
    config.bindings.iter().map(line).collect()
}

#[test]
fn every_spelling_gives_the_same_configuration() {
    let clean =
        v1("onStartup: 5\nschedule:\n- {name: tick, crontab: '* * * * *', allowFailure: true}").unwrap();
    assert_eq!(summary(&clean), ["onStartup onStartup main false", "schedule tick main true"]);
    for spelling in [
        r#"{"configVersion":"v1","onStartup":5,"schedule":[{"name":"tick","crontab":"* * * * *","allowFailure":true}]}"#,
        "{\n\t\"configVersion\": \"v1\",\n\t\"onStartup\": 5,\n\t\"schedule\": [\n\t\t{\"name\": \"tick\", \"crontab\": \"* * * * *\", \"allowFailure\": true}\n\t]\n}\n",
        "\u{feff}---\r\n# a comment\r\nconfigVersion: v1  \r\n\r\nonStartup: 5\r\nschedule:\r\n  - name: tick\r\n    crontab: \"* * * * *\"\r\n    allowFailure: yes\r\n    queue: ''\r\n---\r\n",
    ] {
        assert_eq!(Config::parse(spelling.as_bytes()).as_ref(), Ok(&clean), "{spelling}");
    }
}

#[test]
fn version_0_uses_the_main_queue_and_ignores_keys_below_the_top() {
    let config = Config::parse(b"schedule: [{crontab: '@daily', queue: other}]\nonStartup: -1").unwrap();
    assert_eq!((config.version, config.settings.combine), (Version::V0, false));
    assert_eq!(summary(&config), ["onStartup onStartup main false", "schedule schedule main false"]);
}

#[test]
fn each_setting_stands_alone() {
    let settings = |written| v1(&format!("onStartup: 1\nsettings: {{{written}}}")).unwrap().settings;
    let unset = Settings { min_interval: Duration::ZERO, burst: 1, timeout: None, combine: true };
    assert_eq!(settings("executionBurst: 0"), unset);
    assert_eq!(settings("executionBurst: 3"), Settings { burst: 3, ..unset });
    assert_eq!(settings("executionMinInterval: 1.5s").min_interval, Duration::from_millis(1500));
    assert_eq!(settings("executionTimeout: 1h30m").timeout, Some(Duration::from_secs(5400)));
    assert_eq!(settings("combine: false"), Settings { combine: false, ..unset });
}

#[test]
fn a_binding_that_needs_what_the_daemon_lacks_makes_the_hook_inactive() {
    let (watch, webhook) = ("kubernetes: [{kind: Pod}]", "kubernetesMutating: [{name: a.b.c}]");
    for (rest, cluster, webhooks, lack) in [
        ("onStartup: 1", false, false, None),
        (watch, false, true, Some("--kubeconfig")),
        (watch, true, false, None),
        (webhook, false, true, Some("--kubeconfig")),
        (webhook, true, false, Some("--webhook-address")),
        (webhook, true, true, None),
    ] {
        let reason = v1(rest).unwrap().inactive_because(Means { api: cluster, cluster, webhooks });
        assert_eq!(reason.as_ref().and_then(|it| it.rsplit(' ').next()), lack, "{rest}");
    }
}

#[test]
fn selectors_are_put_in_one_order_and_their_values_stay_values() {
    let config = v1(
        "kubernetes:\n- kind: Pod\n  labelSelector: {matchLabels: {b: '', a: x}, matchExpressions: [\
        {key: e, operator: DoesNotExist}, {key: d.io/d, operator: NotIn, values: [z, w]}, {key: c, operator: Exists}]}\n  \
        fieldSelector: {matchExpressions: [{field: b, operator: NotEquals, value: 'x,y=z'}, {field: a, operator: '==', value: ''}]}",
    );
    let watched = config.unwrap().bindings[0].watched().unwrap().clone();
    assert_eq!((&*watched.labels, &*watched.fields), ("!e,a=x,b=,c,d.io/d notin (w,z)", r"a=,b!=x\,y\=z"));
}

#[test]
fn a_group_adds_its_snapshots_to_those_that_are_named() {
    let config = v1("schedule: [{crontab: '@daily', group: g, includeSnapshotsFrom: [c, a]}]\n\
        kubernetes: [{name: b, kind: Pod, group: g}, {name: a, kind: Pod, group: g}, {name: c, kind: Pod}]");
    let snapshots = Vec::from_iter(config.unwrap().bindings.iter().map(|binding| binding.snapshots.concat()));
    assert_eq!(snapshots, ["abc", "ab", "ab", ""]);
}

#[test]
fn an_error_in_a_binding_for_a_cluster_names_its_cause() {
    let names = Vec::from_iter((0..=MAX_WATCHES).map(|number| format!("n{number}"))).join(",");
    let watches = [
        ("kind: ''", "kubernetes[0]: \"\" is no kind"),
        ("kind: a, apiVersion: a/b/c", "is no apiVersion"),
        ("kind: a, executeHookOnEvent: [Add]", "unknown variant `Add`"),
        ("kind: a, labelSelector: {app: web}", "unknown field `app`"),
        ("kind: a, labelSelector: {matchLabels: {copy: yes}}", "put it in quotes"),
        ("kind: a, labelSelector: {matchLabels: {app: 'a,b'}}", "\"app=a,b\" is no label"),
        ("kind: a, labelSelector: {matchExpressions: [{key: a, operator: In}]}", "In has no values"),
        (
            "kind: a, namespace: {labelSelector: {matchExpressions: [{key: a, operator: Exists, values: [b]}]}}",
            "namespace.labelSelector: Exists has values",
        ),
        ("kind: a, namespace: {nameSelector: {matchNames: ['..']}}", "cannot name a namespace"),
        (
            "kind: a, fieldSelector: {matchExpressions: [{field: 'a,b', operator: Equals, value: c}]}",
            "is no field",
        ),
        (
            "kind: a, nameSelector: {matchNames: [a]}, fieldSelector: {matchExpressions: [{field: metadata.name, operator: Equals, value: c}]}",
            "remove one",
        ),
        ("kind: a, nameSelector: {matchNames: ['']}", "an empty name"),
        (&format!("kind: a, nameSelector: {{matchNames: [{names}]}}"), "over 1000 watches"),
        ("kind: a, resynchronizationPeriod: often", "resynchronizationPeriod"),
        ("kind: a, group: g}, {kind: b, group: g", "rename them"),
    ];
    let admissions = [
        ("name: example.com", "three lower-case parts"),
        ("name: a.b.c, timeoutSeconds: 31", "use 1 to 30"),
        ("name: a.b.c, rules: [{operations: [GET]}]", "unknown variant `GET`"),
        ("name: a.b.c}, {name: a.b.c", "rename one"),
    ];
    let conversions = [
        ("name: a, crdName: crontabs, conversions: [{fromVersion: v1, toVersion: v2}]", "is no crdName"),
        ("name: a, crdName: a.b, conversions: [{fromVersion: v1, toVersion: ''}]", "is no version"),
    ];
    for (key, cases) in [("kubernetes", &watches[..]), (MUTATING, &admissions), (CONVERSION, &conversions)] {
        for (fields, cause) in cases {
            let error = v1(&format!("{key}: [{{{fields}}}]")).unwrap_err();
            assert!(error.0.contains(cause), "{fields}: {error}");
        }
    }
}

#[test]
fn an_error_names_its_cause() {
    let blocking = "{events: [GrantReleased], blocking: true}";
    let many = format!("schedule: [{}]", "{crontab: '@daily'},".repeat(MAX_BINDINGS + 1));
    let long = format!("schedule: [{{crontab: '@daily', queue: {}}}]", "q".repeat(MAX_NAME_BYTES + 1));
    for (rest, cause) in [
        ("", "it has no binding"),
        ("onstartup: 1", "unknown field `onstartup`"),
        ("onStartup: first", "onStartup: invalid type"),
        ("onStartup: 1\nonStartup: 2", "duplicate"),
        ("onStartup: 1\n---\nonStartup: 2", "not one YAML or JSON object"),
        ("schedule: []", "schedule: the list is empty"),
        ("schedule: [{name: a}]", "schedule[0]: missing field `crontab`"),
        ("schedule: [{crontab: '@daily', queu: a}]", "unknown field `queu`"),
        ("schedule: [{crontab: '61 * * * *'}]", "the crontab \"61 * * * *\""),
        ("schedule: [{crontab: '@daily', includeSnapshotsFrom: [a]}]", "exactly one kubernetes binding"),
        ("nodeplug: [{name: a}]", "missing field `events`"),
        ("nodeplug: [{events: []}]", "nodeplug[0].events: the list is empty"),
        ("nodeplug: [{events: [GrantRelease]}]", "did you mean GrantReleased?"),
        (
            "nodeplug: [{events: [GrantAcquired], blocking: true}]",
            "which only GrantReleased and GrantRequested can be",
        ),
        ("nodeplug: [{events: [GrantReleased], blocking: true, allowFailure: true}]", "remove one"),
        (&format!("nodeplug: [{blocking}, {blocking}]"), "rename it"),
        ("onStartup: 1\nsettings: {executionMinInterval: soon}", "settings.executionMinInterval"),
        ("onStartup: 1\nsettings: {executionTimeout: 0s}", "every run needs a limit"),
        ("onStartup: 1\nsettings: {executionTimeout: 30}", "write it like 500ms"),
        ("schedule:\n- crontab: */5 * * * *", "quote a value that begins with *"),
        ("onStartup: 1\nsettings: {executionBurst: 1000001}", "above 1000000"),
        (&many, "more than 256 bindings"),
        (&long, "over 256 bytes"),
    ] {
        let error = v1(rest).unwrap_err();
        assert!(error.0.contains(cause), "{rest}: {error}");
    }
    for (printed, cause) in [
        ("\n# nothing\n", "it is empty"),
        ("starting up", "not one YAML or JSON object"),
        ("configVersion: v2\nonStartup: 1", "configVersion is \"v2\"; use v1"),
        ("nodeplug: [{events: ['*']}]", "add configVersion: v1"),
        (&"[".repeat(100_000), "not valid YAML or JSON"),
    ] {
        let error = Config::parse(printed.as_bytes()).unwrap_err();
        assert!(error.0.contains(cause), "{printed:.40}: {error}");
    }
}

const EVERYTHING: &str = "configVersion: v1
onStartup: 1
schedule: [{name: s, crontab: '*/5 * * * *', queue: q, allowFailure: true, group: g, includeSnapshotsFrom: [k]}]
nodeplug: [{name: e, events: [GrantReleased], blocking: true, jqFilter: .name}]
kubernetes:
- {name: k, apiVersion: v1, kind: Pod, executeHookOnEvent: [Added], nameSelector: {matchNames: [a]},
   labelSelector: {matchExpressions: [{key: a, operator: In, values: [b]}]}, namespace: {nameSelector: {matchNames: [c]}},
   fieldSelector: {matchExpressions: [{field: status.phase, operator: '=', value: x}]}}
kubernetesValidating:
- {name: a.example.com, timeoutSeconds: 5, rules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}
kubernetesCustomResourceConversion: [{name: c, crdName: a.example.com, conversions: [{fromVersion: v1, toVersion: v2}]}]
settings: {executionMinInterval: 3s, executionBurst: 2, executionTimeout: 1m}
";

#[test]
fn the_sample_for_mangling_is_valid() {
    assert_eq!(Config::parse(EVERYTHING.as_bytes()).map(|config| config.bindings.len()), Ok(6));
}

proptest::proptest! {
    #![proptest_config(crate::base::testing::seeded(1000))]

    #[test]
    fn values_of_any_shape_read_alike_in_any_layout(document in mangled_values(EVERYTHING)) {
        let [compact, spread] = [document.to_string(), format!("{document:#}").replace('\n', "\r\n")];
        let config = Config::parse(compact.as_bytes());
        assert!(config.as_ref().err().is_none_or(|error| is_readable(&error.0)), "{config:?}");
        assert_eq!(config.ok(), Config::parse(spread.as_bytes()).ok());
    }

    #[test]
    fn mangled_text_is_taken_or_explained(text in mangled(EVERYTHING)) {
        assert!(Config::parse(&text).err().is_none_or(|error| is_readable(&error.0)));
    }
}
