//! The webhooks' server, with curl in the place of an API server.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::mutations::{Mutator, assert_mixed, assert_unharmed};
use crate::support::*;

const VALIDATING: &str = "kubernetesValidating: [{name: a.b.c}]";
const ALLOW: &str = r#"echo '{"allowed": true}' >$ADMISSION_RESPONSE_PATH"#;

struct Served {
    host: Host,
    url: String,
    /// An API server that never answers.
    _silent: TcpListener,
}

impl Served {
    fn stopped(flags: &[&str]) -> Self {
        let (host, silent) = (Host::stopped(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
        let cluster = json!({ "server": format!("http://{}", silent.local_addr().unwrap()) });
        let kubeconfig = write_kubeconfig(&host.scratch("config"), cluster, json!({}));
        let (url, own) = webhook_flags(&host.scratch(""));
        host.set_flags(&[&[&*kubeconfig, &own], flags].concat());
        Self { host, url, _silent: silent }
    }

    fn running(flags: &[&str]) -> Self {
        let mut served = Self::stopped(flags);
        served.host.start();
        served.host.daemon().says("serving webhooks at");
        served
    }

    fn curl(&self, path: &str, options: &[&str]) -> Command {
        let fixed = ["-sS", "--noproxy", "*", "--cacert", "tls.crt", "-H", "Content-Type: application/json"];
        let mut curl = command("curl", &[&fixed, options, &[&format!("{}{path}", self.url)]].concat());
        curl.current_dir(self.host.scratch(""));
        curl
    }

    fn review(&self, path: &str, mut request: Value) -> Value {
        request["uid"] = "7".into();
        let review = format!("{:#}", json!({ "apiVersion": "any/v1beta1", "request": request }));
        let mut reply: Value =
            serde_json::from_str(&Run::of(&mut self.curl(path, &["-d", &review])).succeeds()).unwrap();
        assert_eq!((&reply["apiVersion"], &reply["response"]["uid"]), (&json!("any/v1beta1"), &json!("7")));
        reply["response"].take()
    }

    fn validate(&self, hook: &str) -> Value {
        self.review(&path(hook), json!({ "name": "x" }))
    }
}

fn path(hook: &str) -> String {
    format!("/validate/{}/a.b.c", slug(hook))
}

#[test]
fn a_hook_that_cannot_answer_follows_its_failure_policy() {
    let served = Served::running(&[]);
    for (name, action, cause) in [
        (
            "crashes",
            r#"echo '{"allowed": true, "message": "no disk"}' >$ADMISSION_RESPONSE_PATH; exit 3"#,
            "exit status: 3); see its output. It said: no disk",
        ),
        ("silent", "", "wrote nothing to ADMISSION_RESPONSE_PATH"),
        ("garbles", r#"echo '{"allowed": "yes"}' >$ADMISSION_RESPONSE_PATH"#, "allowed: invalid type"),
        (
            "patches",
            r#"echo '{"allowed": true, "patch": "W10="}' >$ADMISSION_RESPONSE_PATH"#,
            "only kubernetesMutating",
        ),
    ] {
        served.host.add_hook(name, VALIDATING, action);
        let response = served.validate(name);
        assert_eq!((&response["allowed"], &response["status"]["code"]), (&json!(false), &json!(500)));
        assert_mentions(&response["status"]["message"], &[name, cause]);
        served.host.hook_is(name, "Failing", "");
    }
    let context = json!({ "binding": "a.b.c", "type": "Validating", "review": { "request": { "name": "x", "uid": "7" } } });
    assert_eq!(served.host.runs("silent", 1), [[context]]);

    served.host.add_hook(
        "hangs",
        "kubernetesValidating: [{name: a.b.c, failurePolicy: Ignore, timeoutSeconds: 2}]",
        "await never",
    );
    let response = served.validate("hangs");
    assert_eq!(response["allowed"], true);
    assert_mentions(&response["warnings"], &["hook hangs: it timed out"]);

    let denial =
        r#"echo '{"allowed": null, "message": "no"}' >$ADMISSION_RESPONSE_PATH; echo broken >$METRICS_PATH"#;
    served.host.add_hook("denies", "kubernetesValidating: [{name: a.b.c, failurePolicy: Ignore}]", denial);
    assert_eq!(served.validate("denies")["status"], json!({ "code": 403, "message": "no" }));

    served.host.script("silent", "exit 1");
    served.host.hook_is("silent", "Broken", "");
    assert_mentions(served.validate("silent"), &["\"allowed\":false", "it is broken"]);
    served.host.write_hook("crashes", VALIDATING, ALLOW);
    assert_eq!(served.validate("crashes")["allowed"], true);
}

#[test]
fn a_busy_or_limited_hook_holds_up_only_its_own_requests() {
    let served = Served::running(&["--webhook-max-runs=1"]);
    let bindings =
        "kubernetesValidating: [{name: a.b.c, timeoutSeconds: 1}, {name: slow.b.c, timeoutSeconds: 30}]";
    served.host.add_hook("busy", bindings, &format!("await go; {ALLOW}"));
    served.host.add_hook("limited", &format!("{VALIDATING}\nsettings: {{executionMinInterval: 1h}}"), ALLOW);
    served.host.add_hook("blind", "kubernetes: [{kind: Pod}]\nkubernetesValidating: [{name: a.b.c, timeoutSeconds: 1, includeSnapshotsFrom: [kubernetes]}]", ALLOW);
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| served.review(&path("busy").replace("a.b", "slow.b"), json!({})));
        served.host.runs("busy", 1);
        assert_mentions(served.validate("busy"), &["raise --webhook-max-runs"]);
        assert_eq!(served.validate("limited")["allowed"], true);
        assert_mentions(served.validate("limited"), &["its rate limit"]);
        assert_mentions(served.validate("blind"), &["is not listed yet"]);
        served.host.touch("go");
        assert_eq!(slow.join().unwrap()["allowed"], true);
    });
    assert_eq!(served.host.runs("busy", 1).len(), 1);
}

#[test]
fn a_bad_request_fails_alone() {
    let served = Served::running(&[]);
    served.host.add_hook("hook", VALIDATING, ALLOW);
    fs::write(served.host.scratch("large"), " ".repeat(17 << 20)).unwrap();
    fs::write(served.host.scratch("deep"), format!("{{\"request\": {}", "[".repeat(1 << 20))).unwrap();
    let objects = format!(r#"{{"request": {{"uid": "1", "objects": [{}0]}}}}"#, "0,".repeat(2_000_000));
    fs::write(served.host.scratch("many"), objects).unwrap();
    let (good, valid) = (path("hook"), r#"{"request": {"uid": "1"}}"#);
    for (path, options, answer) in [
        (&*good, &["-d", "{"][..], "400"),
        (&good, &["-d", "{}"], "missing field `request`"),
        (&good, &["-d", "@deep", "-H", "Expect:"], "400"),
        (&good, &["-d", "@large", "-H", "Expect:"], "over 16 MiB"),
        (&good, &["-d", valid, "-H", "Transfer-Encoding: chunked"], "411"),
        (&good, &[], "405"),
        ("/other", &["-d", valid], "no hook answers at /other"),
        ("/convert/a.b", &["-d", valid], "missing field `desiredAPIVersion`"),
        ("/convert/a.b", &["-d", "@many", "-H", "Expect:"], "more than 2000000 keys and values"),
        ("/healthz", &[], "ok\n200"),
    ] {
        let options = [options, &["-w", "%{http_code}"]].concat();
        assert_mentions(Run::of(&mut served.curl(path, &options)).stdout, &[answer]);
    }
    let twice = ["-d", valid, "-w", " %{num_connects};", &format!("{}{good}", served.url)];
    assert_mentions(Run::of(&mut served.curl(&good, &twice)).succeeds(), &["\"allowed\":true", " 1;", " 0;"]);
    assert_eq!(served.host.runs("hook", 2).len(), 2);
}

#[test]
fn each_rule_gets_only_its_objects_and_a_wrong_result_is_refused() {
    let served = Served::running(&[]);
    let add = |name: &str, from: &str, to: &str, answer: &str| {
        let binding =
            format!("{{name: up, crdName: a.io, conversions: [{{fromVersion: {from}, toVersion: {to}}}]}}");
        let action = format!(
            "jq '.[0].review.request.objects | {answer}' $BINDING_CONTEXT_PATH >$CONVERSION_RESPONSE_PATH"
        );
        served.host.add_hook(name, &format!("kubernetesCustomResourceConversion: [{binding}]"), &action);
    };
    let convert =
        |to: &str| format!(r#"{{convertedObjects: map(.apiVersion = "io/{to}" | .way += "{to}")}}"#);
    add("first", "v1", "v2", &convert("v2"));
    add("second", "io/v2", "v3", &convert("v3"));
    add("refuses", "v4", "v3", r#"{failedMessage: "too old"}"#);
    add("loses", "v5", "v3", "{convertedObjects: []}");
    add("forgets", "v6", "v3", "{convertedObjects: .}");
    add("omits-group", "v8", "v3", r#"{convertedObjects: map(.apiVersion = "v3")}"#);
    let review = |versions: &[u8]| {
        let objects =
            Vec::from_iter(versions.iter().map(|it| json!({ "apiVersion": format!("io/v{it}"), "way": "" })));
        served.review("/convert/a.io", json!({ "desiredAPIVersion": "io/v3", "objects": objects }))
    };
    let response = review(&[2, 3, 1, 2]);
    let ways = Vec::from_iter(items(&response["convertedObjects"]).iter().map(|it| &it["way"]));
    assert_eq!(json!([response["result"], ways]), json!([{ "status": "Success" }, ["v3", "", "v2v3", "v3"]]));
    let context = &served.host.runs("second", 2)[0][0];
    assert_eq!(
        json!([context["type"], context["fromVersion"], context["toVersion"]]),
        json!(["Conversion", "io/v2", "v3"])
    );
    assert_eq!(review(&[1, 4])["result"], json!({ "status": "Failure", "message": "too old" }));
    for (version, cause) in [
        (5, "0 convertedObjects for 1"),
        (6, "set its apiVersion to io/v3"),
        (7, "no hook's rules lead from io/v7"),
        (8, "set its apiVersion to io/v3"),
    ] {
        assert_mentions(&review(&[version])["result"], &["Failure", cause]);
    }
}

#[test]
fn any_conversion_review_is_answered_and_succeeds_only_with_the_desired_version() {
    let served = Served::running(&[]);
    let binding = "{name: up, crdName: a.io, conversions: [{fromVersion: v1, toVersion: v2}]}";
    let answer = r#"echo '{"convertedObjects": [{"apiVersion": "io/v2"}]}' >$CONVERSION_RESPONSE_PATH"#;
    served.host.add_hook("up", &format!("kubernetesCustomResourceConversion: [{binding}]"), answer);
    let client = ApiClient::new(&served.url, &fs::read(served.host.scratch("tls.crt")).unwrap(), "");
    let valid = |desired: &str| {
        let objects = json!([{ "apiVersion": "io/v1" }, { "apiVersion": "io/v2", "spec": { "size": 1 } }]);
        json!({ "request": { "uid": "7", "desiredAPIVersion": desired, "objects": objects } })
    };
    let mut mutator = Mutator::seeded();
    let mut were_accepted = Vec::new();
    for _ in mutator.rounds(100) {
        let desired = *mutator.pick(&["io/v2", "io/v2", "io/v2", "v1", "v2", "other/v2"]);
        let review = mutator.document(&valid(desired));
        let (code, reply) = client.raw("POST", "/convert/a.io", api::JSON, review.to_string().as_bytes());
        let (request, response) = (&review["request"], &reply["response"]);
        let is_accepted = response["result"]["status"] == "Success";
        were_accepted.push(is_accepted);
        if is_accepted {
            let versions =
                Vec::from_iter(items(&response["convertedObjects"]).iter().map(|it| &it["apiVersion"]));
            assert_eq!(
                versions,
                vec![&request["desiredAPIVersion"]; items(&request["objects"]).len()],
                "{review}"
            );
        } else {
            assert!(code == 400 || response["result"]["message"].is_string(), "{review}: {reply}");
        }
    }
    assert_mixed(&were_accepted);
    assert_unharmed(&served.host);
}

#[test]
fn certificates_are_followed_and_clients_are_checked() {
    let mut served = Served::stopped(&[]);
    let dir = served.host.scratch("");
    let client_ca = format!("--webhook-client-ca-file={}/client.crt", dir.display());
    served.host.cli(&["validate", &client_ca]).fails(1, &["--webhook-client-ca-file", "No such file"]);
    served
        .host
        .cli(&["validate", "--webhook-url=https://other:1"])
        .fails(1, &["does not suit https://other:1"]);
    served.host.cli(&["validate", "--webhook-url=http://other"]).fails(2, &["write https://"]);
    served.host.start_with(&[&client_ca]);
    served.host.add_hook("hook", VALIDATING, ALLOW);
    served.host.hook_is("hook", "Waiting", "webhooks are not served");

    ["client", "stranger"].into_iter().for_each(|name| make_certificate(&dir, name, "127.0.0.1"));
    let is_served = |client: &str, authority: &str| {
        let [cert, key] = ["crt", "key"].map(|ending| format!("{client}.{ending}"));
        let options = ["--cacert", authority, "--cert", &cert, "--key", &key];
        Run::of(&mut served.curl("/healthz", &options[..if client.is_empty() { 2 } else { 6 }])).stdout
            == "ok\n"
    };
    until(|| is_served("client", "tls.crt"));
    assert!(!is_served("stranger", "tls.crt") && !is_served("", "tls.crt"));

    make_certificate(&dir, "new", "127.0.0.1");
    fs::copy(dir.join("tls.crt"), dir.join("old.crt")).unwrap();
    fs::copy(dir.join("new.crt"), dir.join("tls.crt")).unwrap();
    served.host.daemon().says("keep their earlier certificates");
    assert!(is_served("client", "old.crt"));
    fs::copy(dir.join("new.key"), dir.join("tls.key")).unwrap();
    until(|| is_served("client", "new.crt"));
}

#[test]
fn a_trial_shows_the_answer_and_carries_no_operation_out() {
    let served = Served::stopped(&[]);
    let action = format!(
        "echo $KUBECONFIG; {ALLOW}; echo '{{operation: Delete, kind: Node, name: a}}' >$KUBERNETES_PATCH_PATH"
    );
    served.host.write_hook("hook", VALIDATING, &action);
    served.host.cli(&["hook", "run", "hook"]).fails(1, &["give one with --context"]);
    fs::write(served.host.scratch("context"), r#"{"binding": "a.b.c", "type": "Validating"}"#).unwrap();
    let run = served.host.cli(&[
        "hook",
        "run",
        "hook",
        "--context",
        served.host.scratch("context").to_str().unwrap(),
    ]);
    run.fails(0, &["Delete of Node a, which a trial does not carry out", r#"the answer {"allowed": true}"#]);
    assert_eq!(run.stdout.trim(), served.host.scratch("config").to_str().unwrap());
}
