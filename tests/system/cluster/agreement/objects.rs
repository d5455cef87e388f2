//! Random objects, most of them valid.

use fastrand::Rng;
use serde_json::{Value, json};

pub const NAMESPACES: [&str; 2] = ["team", "team-admins"];
pub const NAMES: [&str; 4] = ["a", "a-b", "a.c", "b"];

/// The two servers are known to differ on mistakes in these fields.
const KEPT_SOUND: [&str; 3] = ["sharedCounters", "consumesCounters", "timeAdded"];

pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
    pub is_namespaced: bool,
    pub field_selectors: &'static [&'static str],
    /// Each is a whole object without its metadata, in YAML.
    pub examples: &'static [&'static str],
}

pub static KINDS: [Kind; 9] = [
    Kind {
        name: "ConfigMap",
        api_version: "v1",
        plural: "configmaps",
        is_namespaced: true,
        field_selectors: &["metadata.namespace=team"],
        examples: &["{data: {a: b, c.d: ''}}", "{data: {a: c}, binaryData: {e: YQ==}}", "{}", "{immutable: false}"],
    },
    Kind {
        name: "Secret",
        api_version: "v1",
        plural: "secrets",
        is_namespaced: true,
        field_selectors: &["type=Opaque"],
        examples: &["{data: {a: YQ==}}", "{stringData: {a: b, c: d}, data: {a: YQ==}}"],
    },
    Kind {
        name: "Event",
        api_version: "v1",
        plural: "events",
        is_namespaced: true,
        field_selectors: &["reason=Started", "involvedObject.name!=x,type=Normal"],
        examples: &[
            "{involvedObject: {kind: Pod, namespace: team, name: x}, reason: Started, type: Normal, count: 2,
              firstTimestamp: '2020-01-01T01:00:00.5+01:00', source: {component: c}}",
            "{involvedObject: {kind: Pod, namespace: team-admins, name: z}, message: m, type: Normal}",
        ],
    },
    Kind {
        name: "Lease",
        api_version: "coordination.k8s.io/v1",
        plural: "leases",
        is_namespaced: true,
        field_selectors: &[],
        examples: &["{}", "{spec: {holderIdentity: me, leaseDurationSeconds: 15, leaseTransitions: 0}}"],
    },
    Kind {
        name: "DeviceClass",
        api_version: "resource.k8s.io/v1",
        plural: "deviceclasses",
        is_namespaced: false,
        field_selectors: &[],
        examples: &[
            "{}",
            "{spec: {selectors: [{cel: {expression: \"device.driver == 'd'\"}}], extendedResourceName: a.com/gpu}}",
            "{spec: {config: [{opaque: {driver: d, parameters: {kind: Config, size: 1}}}]}}",
        ],
    },
    Kind {
        name: "DeviceTaintRule",
        api_version: "resource.k8s.io/v1alpha3",
        plural: "devicetaintrules",
        is_namespaced: false,
        field_selectors: &[],
        examples: &[
            "{spec: {deviceSelector: {driver: d, pool: p, device: g0},
              taint: {key: a.com/hot, value: very, effect: NoExecute, timeAdded: '2020-01-01T00:00:00Z'}}}",
        ],
    },
    Kind {
        name: "ResourceSlice",
        api_version: "resource.k8s.io/v1",
        plural: "resourceslices",
        is_namespaced: false,
        field_selectors: &["spec.nodeName=n1", "spec.driver=d,spec.nodeName="],
        examples: &[
            "{spec: {driver: d, nodeName: n1, pool: {name: p, generation: 0, resourceSliceCount: 1}, devices: [
              {name: g0, attributes: {index: {int: 0}, a.com/ok: {bool: false}, model: {string: ''}, v: {version: 1.2.3}},
               capacity: {memory: {value: 1024Mi}, share: {value: 0.5}, rate: {value: 2000}, e: {value: 10e5}}},
              {name: g1, allowMultipleAllocations: false,
               taints: [{key: hot, effect: NoSchedule, timeAdded: '2020-01-01T00:00:00Z'}]}]}}",
            "{spec: {driver: d, nodeName: n1, pool: {name: p, generation: 2, resourceSliceCount: 2},
              sharedCounters: [{name: card, counters: {memory: {value: 1.5Gi}}}],
              devices: [{name: g0, consumesCounters: [{counterSet: card, counters: {memory: {value: 1Gi}}}],
                         bindsToNode: true, bindingConditions: [Ready], bindingFailureConditions: [Broken]}]}}",
            "{spec: {driver: d, allNodes: true, pool: {name: p/q, generation: 1, resourceSliceCount: 1}, devices: [
              {name: nic, allowMultipleAllocations: true, capacity: {
                rate: {value: 10G, requestPolicy: {default: 1G, validValues: [1G, 2G]}}}}]}}",
            "{spec: {driver: e, pool: {name: p, generation: 1, resourceSliceCount: 1},
              nodeSelector: {nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: In, values: [r1]}]}]}}}",
            "{spec: {driver: e, perDeviceNodeSelection: true, pool: {name: p, generation: 1, resourceSliceCount: 1},
              devices: [{name: g0, nodeName: n1}, {name: g1, allNodes: true}]}}",
        ],
    },
    Kind {
        name: "ResourceClaim",
        api_version: "resource.k8s.io/v1",
        plural: "resourceclaims",
        is_namespaced: true,
        field_selectors: &[],
        examples: &[
            "{spec: {devices: {requests: [{name: r, exactly: {deviceClassName: c}}]}}, status: {reservedFor: [{uid: u}]}}",
            "{spec: {devices: {requests: [{name: r, exactly: {deviceClassName: c, allocationMode: All, adminAccess: true}}]}}}",
            "{spec: {devices: {
              requests: [{name: r, exactly: {deviceClassName: c, count: 2, selectors: [{cel: {expression: 'true'}}],
                           tolerations: [{key: hot, value: very}, {operator: Exists, effect: NoExecute, tolerationSeconds: 0}],
                           capacity: {requests: {rate: 1000M}}}},
                         {name: s, firstAvailable: [{name: big, deviceClassName: c, count: 4}, {name: small, deviceClassName: c}]}],
              constraints: [{requests: [r, s/big], matchAttribute: a.com/numa}, {distinctAttribute: a.com/card}],
              config: [{requests: [s], opaque: {driver: d, parameters: {mode: fast}}}]}}}",
        ],
    },
    Kind {
        name: "ResourceClaimTemplate",
        api_version: "resource.k8s.io/v1",
        plural: "resourceclaimtemplates",
        is_namespaced: true,
        field_selectors: &[],
        examples: &[
            "{spec: {metadata: {labels: {a: b}}, spec: {devices: {requests: [{name: r, exactly: {deviceClassName: c}}]}}}}",
            "{spec: {spec: {devices: {requests: [{name: r, exactly: {deviceClassName: c, adminAccess: true}}]}}}}",
        ],
    },
];

const CLAIM_STATUSES: [&str; 4] = [
    "{}",
    "{allocation: {devices: {results: [{request: r, driver: d, pool: p, device: g0}]}}}",
    "{allocation: {devices: {results: [{request: r, driver: d, pool: p, device: g0}]}},
      reservedFor: [{apiGroup: a.com, resource: grants, name: job, uid: u}],
      devices: [{driver: d, pool: p, device: g0, data: {mode: fast}, conditions: [
        {type: Ready, status: 'True', reason: Done, message: m, lastTransitionTime: '2020-01-01T00:00:00Z'}]}]}",
    "{allocation: {devices: {results: [{request: r, driver: d, pool: p, device: g1, tolerations: [{key: hot}]}],
                             config: [{source: FromClass, opaque: {driver: d, parameters: {a: b}}}]},
                   nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]}}}",
];

impl Kind {
    pub fn path(&self, namespace: Option<&str>) -> String {
        let root = if self.api_version == "v1" { "api" } else { "apis" };
        let namespace = namespace.filter(|_| self.is_namespaced).map(|name| format!("namespaces/{name}/"));
        format!("/{root}/{}/{}{}", self.api_version, namespace.unwrap_or_default(), self.plural)
    }

    /// The binder keeps Secrets, and has rules of its own for their metadata.
    pub fn is_storage(&self) -> bool {
        self.name == "Secret"
    }

    pub fn example(&self, random: &mut Rng, name: &str) -> Value {
        let mut object = yaml(pick(random, self.examples));
        object["apiVersion"] = self.api_version.into();
        object["kind"] = self.name.into();
        object["metadata"] = self.metadata(random);
        object["metadata"]["name"] = name.into();
        object
    }

    pub fn metadata(&self, random: &mut Rng) -> Value {
        let mut metadata =
            yaml(pick(random, &["{}", "{labels: {tier: x}}", "{labels: {tier: z, size: '3'}}"]));
        if !self.is_storage() && random.u8(..4) == 0 {
            metadata["finalizers"] = yaml(pick(random, &["[a.com/one]", "[a.com/two, a.com/one]"]));
        }
        if !self.is_storage() && random.u8(..6) == 0 {
            metadata["ownerReferences"] = yaml("[{apiVersion: a.com/v1, kind: Widget, name: w, uid: u}]");
        }
        if random.u8(..6) == 0 {
            metadata["annotations"] = json!({ "a.com/Note": "any text" });
        }
        metadata
    }
}

pub fn claim_status(random: &mut Rng) -> Value {
    yaml(pick(random, &CLAIM_STATUSES))
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(&text.replace('\n', " ")).unwrap()
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Spoils one value somewhere in `value`, as a mistake in a manifest would.
pub fn spoil(random: &mut Rng, value: &mut Value) {
    let length = value.as_object().map_or(value.as_array().map_or(0, Vec::len), |fields| fields.len());
    if length > 0 && random.u8(..8) > 0 {
        let position = random.usize(..length);
        return match value {
            Value::Object(fields) => match fields.iter_mut().nth(position).unwrap() {
                (name, _) if KEPT_SOUND.contains(&name.as_str()) => {}
                (_, field) => spoil(random, field),
            },
            items => spoil(random, &mut items[position]),
        };
    }
    *value = match (value.take(), random.u8(..5)) {
        (_, 0) => Value::Null,
        (Value::String(_), 1) => json!(7),
        (_, 1) => json!("text"),
        (Value::String(_), _) => pick(random, &["", "Not Valid", "other", &"long".repeat(70)]).into(),
        (Value::Number(_), _) => pick(random, &[0, -1, 40]).into(),
        (Value::Bool(flag), _) => (!flag).into(),
        (Value::Array(items), 2) => items.iter().chain(&items).cloned().collect(),
        (Value::Array(_), _) => json!([]),
        (Value::Object(mut fields), 2) => {
            fields.insert("novelty".to_owned(), "new".into());
            fields.into()
        }
        _ => json!({}),
    };
}
