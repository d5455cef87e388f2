use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::base::testing::{is_readable, mangled_values, seeded};
use crate::base::yaml;
use crate::install::views::PlanView;

const PLUGIN: &str = "
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node}
spec:
  template:
    spec:
      containers:
      - name: plugin
        image: example.com/plugin:1
        volumeMounts: [{name: sockets, mountPath: /sockets}]
      volumes: [{name: sockets, hostPath: {path: /var/lib/kubelet/device-plugins/}}]";
const VALUES: &str = "
---
{kind: ConfigMap, metadata: {name: map}, data: {A: one, B: two}, binaryData: {C: dGhyZWU=}}
---
{kind: Secret, metadata: {name: login}, data: {USER: cm9vdA==}, stringData: {PASSWORD: hunter2}}
---
";

fn parsed(text: &str) -> Value {
    yaml::documents(text.as_bytes()).unwrap().remove(0)
}

/// Returns [`PLUGIN`] with more fields in its pod, and in its container.
fn plugin_with(pod: &str, container: &str) -> String {
    let mut plugin = parsed(PLUGIN);
    let spec = &mut plugin["spec"]["template"]["spec"];
    add(&mut spec["containers"][0], parsed(&format!("{{{container}}}")));
    add(spec, parsed(&format!("{{{pod}}}")));
    format!("---\n{plugin}\n---\n")
}

/// Lists are joined, and other fields are replaced.
fn add(object: &mut Value, fields: Value) {
    for (key, value) in fields.as_object().unwrap() {
        match object[key].as_array_mut().zip(value.as_array()) {
            Some((list, more)) => list.extend(more.clone()),
            None => object[key] = value.clone(),
        }
    }
}

fn workload(kind: &str, name: &str, pod: &str) -> String {
    format!(
        "---\n{{kind: {kind}, metadata: {{name: {name}}}, spec: {{template: {{spec: {{{pod}}}}}}}}}\n---\n"
    )
}

fn plan_on(text: &str, change: impl FnOnce(&mut Machine, &mut Choices)) -> Result<Plan, Invalid> {
    let labels = [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "amd64"), ("zone", "a")];
    let node =
        Node { name: "n1".into(), labels: labels.map(|(key, value)| (key.into(), value.into())).into() };
    let stored = |id: &ObjectId| (id.name == "applied").then(|| json!({ "data": { "A": "stored" } }));
    let mut machine = Machine {
        root_dir: KUBELET_ROOT.into(),
        node,
        cores: 8,
        memory_bytes: 1 << 30,
        has_api: true,
        stored: &stored,
    };
    let mut choices = Choices::default();
    change(&mut machine, &mut choices);
    let mut manifests = Manifests::new("default");
    manifests.add(text.as_bytes())?;
    plan(&manifests, &machine, &choices)
}

fn shown(plan: &Plan) -> Value {
    json!(PlanView::of(plan, "n1"))
}

fn view(text: &str) -> Value {
    shown(&plan_on(text, |_, _| {}).unwrap())
}

fn error_of(text: &str) -> String {
    plan_on(text, |_, _| {}).err().expect("it is refused").0
}

fn names(list: &Value) -> String {
    list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn variables_are_filled_in_as_kubelet_does() {
    let env = "env: [{name: A, value: x}, {name: B, value: '$(A)$(C)'}, {name: C, value: '$(A)'}, {name: D, value: '$$(A)'}]";
    for (written, want) in [
        ("$(A)-$(A)", "x-x"),
        ("$(B)", "x$(C)"),
        ("$(D)", "$(A)"),
        ("$$(A) $$$(A) $$", "$(A) $x $"),
        ("$(NONE) $() $A ${A} é$", "$(NONE) $() $A ${A} é$"),
        ("$(A $$", "$(A $"),
        ("$($(A))", "$($(A))"),
        ("", ""),
        (&"$A ".repeat(30_000), &"$A ".repeat(30_000)),
        ("$(KUBERNETES_SERVICE_PORT)", "<the API's port>"),
    ] {
        let view = view(&plugin_with("", &format!("{env}, command: [run], args: [{written:?}]")));
        assert_eq!(view["containers"][0]["command"], json!(["run", want]), "{written}");
    }
}

#[test]
fn values_come_from_objects_and_from_the_downward_api() {
    let cases = [
        ("fieldRef: {fieldPath: spec.nodeName}", json!("n1")),
        ("fieldRef: {fieldPath: metadata.namespace, apiVersion: v1}", json!("default")),
        ("fieldRef: {fieldPath: spec.serviceAccountName}", json!("default")),
        ("fieldRef: {fieldPath: status.podIP}", json!("<the pod's IP address>")),
        ("fieldRef: {fieldPath: \"metadata.labels['none']\"}", json!("")),
        ("resourceFieldRef: {resource: limits.memory, divisor: 1Mi}", json!("64")),
        ("resourceFieldRef: {resource: requests.memory, divisor: '0'}", json!("67108864")),
        ("resourceFieldRef: {resource: requests.cpu}", json!("1")),
        ("resourceFieldRef: {resource: limits.cpu, divisor: 1m}", json!("8000")),
        ("configMapKeyRef: {name: map, key: C}", json!("three")),
        ("configMapKeyRef: {name: applied, key: A}", json!("stored")),
        ("configMapKeyRef: {name: map, key: Z, optional: true}", Value::Null),
        ("secretKeyRef: {name: none, key: Z, optional: true}", Value::Null),
        ("secretKeyRef: {name: login, key: USER}", json!("<secret>")),
    ];
    for (source, want) in cases {
        let resources = "resources: {limits: {memory: 64Mi}, requests: {cpu: 0.1}}";
        let view = view(
            &(plugin_with("", &format!("{resources}, env: [{{name: V, valueFrom: {{{source}}}}}]")) + VALUES),
        );
        assert_eq!((&view["containers"][0]["env"]["V"], &view["missing"]), (&want, &json!([])), "{source}");
    }
}

#[test]
fn a_secret_is_shown_nowhere_and_what_is_missing_is_named() {
    let container = "envFrom: [{secretRef: {name: login}, prefix: X_}, {configMapRef: {name: map}}, {secretRef: {name: cloud}}],
        env: [{name: A, value: 'a:$(X_PASSWORD)'}, {name: Z, valueFrom: {configMapKeyRef: {name: map, key: Z}}}], args: [-p=$(A), $(B)]";
    let plan = plan_on(&(plugin_with("", container) + VALUES), |_, _| {}).unwrap();
    let view = shown(&plan);
    assert!(!view.to_string().contains("hunter2"));
    assert_eq!(view["containers"][0]["command"], json!(["-p=a:<secret>", "two"]));
    assert_eq!(plan.pods[0].containers[0].env["A"].filled(&Default::default()), "a:hunter2");
    assert_eq!(plan.missing, ["the Secret default/cloud", "the key Z in the ConfigMap default/map"]);
    assert!(plan.require_complete().is_err());
}

#[test]
fn selectors_decide_among_variants_and_name_the_way_out() {
    let affinity = |terms: &str| {
        format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
        )
    };
    let term = |key, operator| {
        format!("{{matchExpressions: [{{key: {key}, operator: {operator}, values: [a, b]}}]}}")
    };
    let cases = [
        ("nodeSelector: {beta.kubernetes.io/os: linux, zone: a}".to_owned(), None),
        (affinity(&format!("{}, {}", term("gpu", "In"), term("zone", "In"))), None),
        (affinity(&term("type", "NotIn")), None),
        (
            "nodeSelector: {kubernetes.io/os: windows, gpu: 'on'}".to_owned(),
            Some("other machines, with kubernetes.io/os=windows"),
        ),
        ("nodeSelector: {gpu: 'on', rack: '7'}".to_owned(), Some("add --node-labels=gpu=on,rack=7")),
        (
            affinity(&format!("{}, {}", term("kubernetes.io/arch", "In"), term("gpu", "In"))),
            Some("add --node-labels=gpu=a"),
        ),
        (affinity(&term("zone", "NotIn")), Some("zone notin (a, b)")),
    ];
    for (fields, reason) in cases {
        let variant = plugin_with(&fields, "").replace("\"node\"", "\"variant\"");
        let view = view(&(plugin_with("", "") + &variant));
        assert_eq!(names(&view["pods"]), if reason.is_none() { "node variant" } else { "node" }, "{fields}");
        if let Some(reason) = reason {
            assert!(view["leftOut"][0]["reason"].as_str().unwrap().contains(reason), "{view}");
            assert!(error_of(&variant).contains(reason), "{fields}");
        }
    }
}

#[test]
fn a_controller_runs_without_its_sidecars_and_its_socket_is_found() {
    let cases = [
        ("image: a.io/csi-provisioner:1, args: [--csi-address=/s/a.sock]", "a.sock"),
        (
            "image: 'a.io:5/mirrored-csi-attacher@sha256:0', args: [-csi-address, 'unix:///s/b.sock']",
            "b.sock",
        ),
        (
            "image: a.io/all, command: [/csi-resizer, --csi-address=$(A)], env: [{name: A, value: 'unix:/s/c/d'}]",
            "c/d",
        ),
        ("image: ose-csi-external-provisioner", "deep/socket"),
        ("image: csi-provisioner, args: [--csi-address=/var/lib/kubelet/plugins/x/e]", "e"),
    ];
    for (sidecar, socket) in cases {
        let mounts =
            "volumeMounts: [{name: s, mountPath: /s/}, {name: s, mountPath: /run/csi, subPath: deep},
            {name: s, mountPath: /var/lib/kubelet/plugins/x}]";
        let pod = format!(
            "nodeSelector: {{control-plane: ''}}, volumes: [{{name: s, emptyDir: }}],
            containers: [{{name: helper, {sidecar}, {mounts}}}, {{name: driver, image: d, {mounts}}}]"
        );
        let text = workload("Deployment", "controller", &pod)
            + &workload("Deployment", "web", "containers: [{name: w, image: w}]");
        let plan = plan_on(&text, |machine, _| machine.root_dir = "/srv".into()).unwrap();
        assert_eq!(plan.pods[0].controller.as_ref().unwrap().path, Path::new(socket), "{sidecar}");
        assert_eq!(names(&shown(&plan)["containers"]), "driver");
        assert_eq!(names(&shown(&plan)["leftOut"]), "web nodeSelector helper");
    }
    let mount = "args: [--csi-address=/sockets/s], volumeMounts: [{name: sockets, mountPath: /sockets}]";
    let sidecars = format!(
        "containers: [{{name: a, image: csi-provisioner, {mount}}}, {{name: b, image: csi-node-driver-registrar, {mount}}}]"
    );
    assert_eq!(view(&plugin_with(&sidecars, ""))["pods"][0]["isController"], false);
}

#[test]
fn paths_follow_the_root_directory() {
    let container = "args: ['--a=unix:///var/lib/kubelet/x,/var/lib/kubelet', /var/lib/kubelet-2],
        volumeMounts: [{name: sockets, mountPath: /var/lib/kubelet/device-plugins/, readOnly: true}]";
    let plan =
        plan_on(&plugin_with("", container), |machine, _| machine.root_dir = "/srv/root".into()).unwrap();
    let container = &shown(&plan)["containers"][0];
    assert_eq!(container["command"], json!(["--a=unix:///srv/root/x,/srv/root", "/var/lib/kubelet-2"]));
    let paths = container["hostPaths"].as_array().unwrap();
    assert!(paths.iter().all(|it| it["hostPath"] == "/srv/root/device-plugins"));
    let targets: Vec<_> = paths.iter().map(|it| it["mountPath"].as_str().unwrap()).collect();
    assert_eq!(targets, ["/sockets", "/var/lib/kubelet/device-plugins", "/srv/root/device-plugins"]);
}

#[test]
fn an_account_has_the_rules_that_are_bound_to_it() {
    let cases = [
        (
            "ClusterRoleBinding",
            "ClusterRole, name: r",
            "ServiceAccount, name: me, namespace: default",
            json!([[null, "a"]]),
        ),
        (
            "ClusterRoleBinding",
            "ClusterRole, name: r",
            "ServiceAccount, name: me, namespace: other",
            json!([]),
        ),
        ("ClusterRoleBinding", "ClusterRole, name: r", "ServiceAccount, name: me", json!([])),
        ("ClusterRoleBinding", "Role, name: r", "Group, name: 'system:serviceaccounts'", json!([])),
        (
            "ClusterRoleBinding",
            "ClusterRole, name: cluster-admin",
            "Group, name: 'system:serviceaccounts:default'",
            json!([[null, "*"]]),
        ),
        ("RoleBinding", "ClusterRole, name: r", "ServiceAccount, name: me", json!([["default", "a"]])),
        (
            "RoleBinding",
            "Role, name: r",
            "User, name: 'system:serviceaccount:default:me'",
            json!([["default", "b"]]),
        ),
        ("RoleBinding", "Role, name: r", "User, name: me", json!([])),
        ("RoleBinding", "ClusterRole, name: edit", "ServiceAccount, name: me", json!([])),
    ];
    for (kind, role, subject, want) in cases {
        let objects = format!(
            "{{kind: ClusterRole, metadata: {{name: r}}, rules: [{{resources: [a], namespace: x}}]}}\n---\n\
             {{kind: Role, metadata: {{name: r}}, rules: [{{resources: [b]}}]}}\n---\n\
             {{kind: {kind}, metadata: {{name: b}}, roleRef: {{kind: {role}}}, subjects: [{{kind: {subject}}}]}}"
        );
        let view = view(&(plugin_with("serviceAccountName: me", "") + &objects));
        let rules = view["pods"][0]["serviceAccount"]["rules"].as_array().unwrap().iter();
        assert_eq!(
            Value::from_iter(rules.map(|it| json!([it["namespace"], it["resources"][0]]))),
            want,
            "{kind} {role} {subject}"
        );
        assert_eq!(names(&view["leftOut"]).contains('b'), want == json!([]));
    }
    let binding = "{kind: ClusterRoleBinding, metadata: {name: b, annotations: {helm.sh/hook: pre-delete}},
        roleRef: {kind: ClusterRole, name: cluster-admin}, subjects: [{kind: Group, name: 'system:authenticated'}]}";
    assert_eq!(view(&(plugin_with("", "") + binding))["pods"][0]["serviceAccount"]["rules"], json!([]));
    assert_eq!(
        view(&plugin_with("automountServiceAccountToken: false", ""))["pods"][0]["serviceAccount"],
        Value::Null
    );
}

#[test]
fn nothing_is_dropped_silently() {
    let objects = "{kind: Service, metadata: {name: metrics}}\n---\n{kind: StorageClass, metadata: {name: fast}}\n---\n\
        {kind: StorageClass, metadata: {name: slow}}\n---\n{kind: ConfigMap, metadata: {name: t, annotations: {helm.sh/hook: test}}}";
    let pod = "tolerations: [{operator: Exists}], hostNetwrok: true, dnsConfig: {}, initContainers: null,
        volumes: [{name: unused, nfs: {server: a}}], containers: [{name: extra, image: e}]";
    let container = "imagePullPolicy: '', resources: {limits: {cpu: 1, a.com/gpu: 1}}, securityContext: {procMount: Unmasked}, livenessProbe: {httpGet: {port: web}}";
    let text = plugin_with(pod, container) + objects;
    let plan = plan_on(&text, |_, choices| choices.without = vec!["extra".into(), "slow".into()]).unwrap();
    let view = shown(&plan);
    let fields = "hostNetwrok tolerations resources.limits.a.com/gpu securityContext.procMount livenessProbe";
    assert_eq!(names(&view["leftOut"]), format!("{fields} extra t metrics slow"));
    assert_eq!(names(&view["objects"]), "fast");

    let without_api = plan_on(&text, |machine, _| machine.has_api = false).unwrap();
    assert!(without_api.objects.is_empty() && without_api.pods[0].account.is_none());
    assert!(names(&shown(&without_api)["leftOut"]).ends_with("serviceAccountName t metrics fast slow"));
    assert!(plan_on(&text, |_, choices| choices.without = vec!["extr".into()]).is_err());
}

#[test]
fn bad_input_is_refused_with_its_place() {
    let volume = |source: &str| {
        plugin_with(&format!("volumes: [{{name: v, {source}}}]"), "volumeMounts: [{name: v, mountPath: /v}]")
    };
    let doubling: String =
        (1..40).map(|n| format!("{{name: V{n}, value: '$(V{0})$(V{0})'}}, ", n - 1)).collect();
    let repeated =
        format!("env: [{{name: A, value: {}}}], args: [{}]", "a".repeat(100_000), "$(A), ".repeat(400));
    let cases = [
        (plugin_with("", "name: 'a b'"), "DaemonSet default/node: the container name \"a b\""),
        (plugin_with("", "image: --privileged"), "container plugin: the image"),
        (plugin_with("", "image: 'dir:/etc'"), "the image"),
        (plugin_with("", "env: [{name: 'A,target=B', value: c}]"), "the variable name"),
        (plugin_with("", "env: [{name: A, value: 1}]"), "container plugin: env[0].value: invalid type"),
        (plugin_with("", "args: [\"\\0\"]"), "NUL"),
        (plugin_with("", "securityContext: {capabilities: {add: ['KILL,ALL']}}"), "not a capability"),
        (plugin_with("", "resources: {limits: {memory: 1GB}}"), "not a quantity"),
        (
            plugin_with("", "volumeMounts: [{name: none, mountPath: /a}]"),
            "volume none: a container mounts it",
        ),
        (plugin_with("", "volumeMounts: [{name: sockets, mountPath: /a, subPath: ../..}]"), "without '..'"),
        (
            plugin_with(
                "",
                "volumeMounts: [{name: sockets, mountPath: /a, mountPropagation: Bidirectional}]",
            ),
            "only a privileged",
        ),
        (plugin_with("containers: [{name: plugin, image: a}]", ""), "two containers"),
        (plugin_with("securityContext: {sysctls: [{name: a, value: '1,b=2'}]}", ""), "comma"),
        (
            volume("configMap: {name: map, items: [{key: A, path: /etc/passwd}]}") + VALUES,
            "volume v: the path",
        ),
        (
            volume("configMap: {name: m}") + "{kind: ConfigMap, metadata: {name: m}, data: {../x: a}}",
            "volume v: the path",
        ),
        (
            volume("secret: {secretName: s}") + "{kind: Secret, metadata: {name: s}, data: {k: '?'}}",
            "data.k is not base64",
        ),
        (volume("persistentVolumeClaim: {claimName: a}"), "of the kind persistentVolumeClaim"),
        (volume("hostPath: {path: dev}"), "not absolute"),
        (plugin_with("", &format!("env: [{{name: V0, value: a}}, {doubling}]")), "longer than 128 KiB"),
        (plugin_with("", &repeated), "more than 32 MiB"),
        (plugin_with("", &format!("args: [{}]", "a, ".repeat(1001))), "more than 1000 items"),
        (
            (0..65).map(|n| plugin_with("", "").replace("\"node\"", &format!("\"n{n}\""))).collect(),
            "more than 64 containers",
        ),
        (
            (0..2001).map(|n| format!("---\n{{kind: A, metadata: {{name: n{n}}}}}\n")).collect(),
            "up to 2000 objects",
        ),
        (workload("DaemonSet", "other", "containers: [{name: a, image: b}]"), "no plugin would run"),
        (
            PLUGIN.replace("/var/lib/kubelet", "/var/lib/k0s/kubelet"),
            "it takes /var/lib/k0s/kubelet for kubelet's directory",
        ),
        ("replicaCount: 1".to_owned(), "document 1: it is not a Kubernetes object"),
    ];
    for (text, mention) in cases {
        let error = error_of(&text);
        assert!(error.contains(mention), "{mention:?} is not in: {error}");
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_workload_of_any_shape_is_refused_or_gives_a_plan_that_can_be_stored(content in mangled_values(
        "{kind: DaemonSet, metadata: {name: a, namespace: b}, spec: {template: {metadata: {labels: {c: d}}, spec: {
            nodeSelector: {zone: a}, hostAliases: [{ip: '::1', hostnames: [e]}], imagePullSecrets: [{name: f}],
            initContainers: [{name: g, image: csi-provisioner, args: [--csi-address=/s/s], volumeMounts: [{name: s, mountPath: /s}]}],
            containers: [{name: h, image: i, command: [$(A)], ports: [{name: p, containerPort: 1, hostPort: 2}],
                env: [{name: A, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1}}}], resources: {limits: {cpu: 1}},
                livenessProbe: {httpGet: {port: p}}, volumeMounts: [{name: s, mountPath: /s, subPathExpr: $(A)}, {name: t, mountPath: t}]}],
            volumes: [{name: s, hostPath: {path: /var/lib/kubelet}},
                {name: t, projected: {sources: [{serviceAccountToken: {path: t}}, {configMap: {name: applied}}]}}]}}}}"
    )) {
        match plan_on(&content.to_string(), |_, _| {}) {
            Ok(plan) => {
                let stored: Plan = serde_json::from_str(&json!(plan).to_string()).unwrap();
                prop_assert!(stored.pods == plan.pods);
            }
            Err(error) => prop_assert!(is_readable(&crate::base::text::printable(&error.0)), "{}", error),
        }
    }
}
