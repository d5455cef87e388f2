use super::*;

fn v1(rest: &str) -> Result<Config, String> {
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
fn a_binding_that_needs_an_api_server_makes_the_hook_inactive() {
    let config = v1(
        "schedule: [{crontab: '@daily', includeSnapshotsFrom: [pods]}]\nkubernetes: [{name: pods, kind: Pod}]",
    );
    assert!(config.unwrap().inactive_because().unwrap().contains("kubernetes binding needs an API server"));
    assert_eq!(v1("onStartup: 1").unwrap().inactive_because(), None);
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
        ("nodeplug: [{events: [GrantAcquired], blocking: true}]", "which only GrantReleased can be"),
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
        assert!(error.contains(cause), "{rest}: {error}");
    }
    for (printed, cause) in [
        ("\n# nothing\n", "it is empty"),
        ("starting up", "not one YAML or JSON object"),
        ("configVersion: v2\nonStartup: 1", "configVersion is \"v2\"; use v1"),
        ("nodeplug: [{events: ['*']}]", "add configVersion: v1"),
        (&"[".repeat(100_000), "not valid YAML or JSON"),
    ] {
        let error = Config::parse(printed.as_bytes()).unwrap_err();
        assert!(error.contains(cause), "{printed:.40}: {error}");
    }
}
