//! Makes random cases. Each has a node and a driver of its own, so that many fit into one cluster.
//!
//! Where they can, the cases avoid the combinations that kube-scheduler 1.34 gets wrong, which docs/internals.md lists. The unit
//! tests of the allocator cover those.

use fastrand::Rng;
use serde_json::{Value, json};

/// The most devices that one request gets.
const MAX_COUNT: usize = 3;

pub struct Case {
    /// Also the name of its node.
    pub name: String,
    /// Slices, classes, taint rules, and resource claims that are allocated.
    pub objects: Vec<Value>,
    /// The resource claims that are to be allocated together.
    pub claims: Vec<Value>,
    /// If the scheduler passes over a device because of a taint or a constraint, it keeps that device's counters.
    pub can_leak_counters: bool,
}

struct Maker {
    random: Rng,
    name: String,
    driver: String,
    objects: Vec<Value>,
    devices: usize,
    has_counters: bool,
    has_shares: bool,
    has_taints: bool,
    has_match: bool,
    has_distinct: bool,
    has_spanning_pool: bool,
}

impl Case {
    pub fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut one_in = |odds| random.u8(..odds) == 0;
        let mut maker = Maker {
            name: format!("c{seed}"),
            driver: format!("c{seed}.example.com"),
            objects: classes(),
            devices: 0,
            has_counters: one_in(4),
            has_shares: one_in(3),
            has_taints: one_in(3),
            has_match: one_in(3),
            has_distinct: one_in(5),
            has_spanning_pool: one_in(6),
            random,
        };
        maker.add_pools();
        maker.add_rules();
        let count = maker.one_of([1, 1, 2]);
        let claims = (0..count).map(|index| maker.claim(index, index + 1 == count)).collect();
        let can_leak_counters =
            maker.has_counters && (maker.has_taints || maker.has_match || maker.has_distinct);
        Self { name: maker.name, objects: maker.objects, claims, can_leak_counters }
    }
}

/// All cases share these, because the scheduler goes over every slice again for each class that it reads.
pub fn classes() -> Vec<Value> {
    let class = |(name, size)| {
        let selector =
            json!({ "cel": { "expression": format!("device.attributes[device.driver].size >= {size}") } });
        let config = json!({ "opaque": { "driver": "example.com", "parameters": { "tag": name } } });
        let spec = json!({ "selectors": [selector], "config": [config] });
        json!({ "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": { "name": name }, "spec": spec })
    };
    [("any", 1), ("large", 2)].map(class).into()
}

impl Maker {
    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    fn one_of<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.random.choice(choices).unwrap()
    }

    fn amount(&mut self, range: std::ops::RangeInclusive<u8>) -> String {
        self.random.u8(range).to_string()
    }

    fn object(&self, kind: &str, name: &str, spec: Value) -> Value {
        let version =
            if kind == "DeviceTaintRule" { "resource.k8s.io/v1alpha3" } else { "resource.k8s.io/v1" };
        let metadata = json!({ "name": format!("{}-{name}", self.name) });
        json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec })
    }

    fn selector(&self, comparison: &str) -> Value {
        let driver = &self.driver;
        json!({ "cel": { "expression": format!("device.driver == '{driver}' && device.attributes['{driver}'].{comparison}") } })
    }

    fn add_pools(&mut self) {
        let here = json!({ "nodeName": self.name });
        if self.has_spanning_pool {
            self.add_slice("spanning", 1, 2, here.clone());
            self.add_slice("spanning", 1, 2, json!({ "nodeName": "elsewhere" }));
        } else {
            let count = self.one_of([1, 1, 2]);
            (0..count).for_each(|_| self.add_slice("local", 2, count, here.clone()));
            if self.one_in(5) {
                self.add_slice("local", 1, 1, here);
            }
        }
        if self.one_in(2) {
            let reach = if self.one_in(3) { json!({ "perDeviceNodeSelection": true }) } else { self.reach() };
            self.add_slice("network", 1, 1, reach);
        }
    }

    fn reach(&mut self) -> Value {
        let requirement = json!({ "key": "case", "operator": "In", "values": [self.one_of([&*self.name.clone(), &self.name.clone(), "other"])] });
        let selector =
            json!({ "nodeSelector": { "nodeSelectorTerms": [{ "matchExpressions": [requirement] }] } });
        self.one_of([
            selector.clone(),
            selector,
            json!({ "allNodes": true }),
            json!({ "nodeName": "elsewhere" }),
        ])
    }

    fn add_slice(&mut self, pool: &str, generation: u8, slices: u8, mut spec: Value) {
        // When the scheduler picks a request's Nth device, it also tests the capacity of the slice's Nth device, and
        // crashes if there is none. So each slice starts with devices that pass the test, and are in no class.
        let position = self.objects.len();
        let filler = |index| {
            let capacity = json!({ "bandwidth": { "value": "1000" } });
            let attributes = json!({ "size": { "int": 0 }, "index": { "int": -1 } });
            json!({ "name": format!("filler-{position}-{index}"), "attributes": attributes, "capacity": capacity })
        };
        let mut devices: Vec<_> = (0..MAX_COUNT).map(filler).collect();
        for _ in 0..self.random.usize(1..=4) {
            devices.push(self.device());
        }
        if spec["perDeviceNodeSelection"] == true {
            for (index, device) in devices.iter_mut().enumerate() {
                let is_local = index < MAX_COUNT || self.one_in(3);
                let reach = if is_local { json!({ "nodeName": self.name }) } else { self.reach() };
                device.as_object_mut().unwrap().extend(reach.as_object().unwrap().clone());
            }
        }
        if self.has_counters {
            let counters = json!({ "cores": { "value": self.amount(3..=5) }, "memory": { "value": "4Gi" } });
            spec["sharedCounters"] = json!([{ "name": "card", "counters": counters }]);
        }
        if self.one_in(2) {
            let held = self.random.choice(&devices[MAX_COUNT..]).unwrap();
            self.add_holder(pool, held);
        }
        spec["driver"] = json!(self.driver);
        spec["pool"] = json!({ "name": pool, "generation": generation, "resourceSliceCount": slices });
        spec["devices"] = json!(devices);
        let age = if (pool, generation) == ("local", 1) { "outdated" } else { "current" };
        self.objects.push(self.object("ResourceSlice", &format!("{age}-{position}"), spec));
    }

    fn device(&mut self) -> Value {
        let attributes =
            json!({ "index": { "int": self.devices }, "size": { "int": self.random.u8(1..=3) } });
        let capacity = json!({ "bandwidth": { "value": self.amount(6..=10) } });
        let mut device =
            json!({ "name": format!("d{}", self.devices), "attributes": attributes, "capacity": capacity });
        self.devices += 1;
        if !self.one_in(8) {
            let name = self.one_of(["numa".to_owned(), format!("{}/numa", self.driver)]);
            let value = self.random.u8(..3);
            device["attributes"][name] =
                if self.one_in(8) { json!({ "string": value.to_string() }) } else { json!({ "int": value }) };
        }
        if self.has_shares && !self.one_in(3) {
            device["allowMultipleAllocations"] = json!(true);
            let range = json!({ "default": "3", "validRange": { "min": "1", "max": "5", "step": "2" } });
            let values = json!({ "default": "2", "validValues": ["2", "4", "6"] });
            device["capacity"]["bandwidth"]["requestPolicy"] = self.one_of([range, values, Value::Null]);
        } else if self.has_counters && !self.one_in(5) {
            let memory = self.one_of(["1Gi", "1536Mi", "3Gi"]);
            let counters = json!({ "cores": { "value": self.amount(1..=3) }, "memory": { "value": memory } });
            device["consumesCounters"] = json!([{ "counterSet": "card", "counters": counters }]);
        }
        if self.has_taints && self.one_in(3) {
            device["taints"] = json!([self.taint()]);
        }
        if self.one_in(12) {
            device["bindsToNode"] = json!(true);
        }
        if self.one_in(12) {
            device["bindingConditions"] = json!(["Attached"]);
            device["bindingFailureConditions"] = json!(["Lost"]);
        }
        device
    }

    fn taint(&mut self) -> Value {
        let effect = self.one_of(["NoSchedule", "NoExecute"]);
        json!({ "key": self.one_of(["hot", "worn"]), "value": self.one_of(["a", "b"]), "effect": effect })
    }

    fn add_holder(&mut self, pool: &str, device: &Value) {
        let mut request = json!({ "deviceClassName": "any" });
        let mut result =
            json!({ "request": "r", "driver": self.driver, "pool": pool, "device": device["name"] });
        if device["allowMultipleAllocations"] == true {
            result["shareID"] = json!(format!("00000000-0000-4000-8000-{:012}", self.objects.len()));
            result["consumedCapacity"] = json!({ "bandwidth": self.amount(1..=6) });
        } else if self.one_in(4) {
            request["adminAccess"] = json!(true);
            result["adminAccess"] = json!(true);
        }
        let spec = json!({ "devices": { "requests": [{ "name": "r", "exactly": request }] } });
        let mut claim = self.object("ResourceClaim", &format!("holder-{}", self.objects.len()), spec);
        claim["status"] = json!({ "allocation": { "devices": { "results": [result] } } });
        self.objects.push(claim);
    }

    fn add_rules(&mut self) {
        for index in 0..if self.has_taints { self.random.u8(..3) } else { 0 } {
            let device = format!("d{}", self.random.usize(..self.devices));
            let mut selector = self.one_of([
                json!({ "device": device }),
                json!({ "pool": "local", "device": device }),
                json!({ "pool": "network" }),
                json!({ "deviceClassName": "large" }),
                json!({ "selectors": [self.selector("size == 1")] }),
            ]);
            selector["driver"] = json!(self.driver);
            let spec = json!({ "deviceSelector": selector, "taint": self.taint() });
            self.objects.push(self.object("DeviceTaintRule", &format!("rule-{index}"), spec));
        }
    }

    fn claim(&mut self, index: usize, is_last: bool) -> Value {
        let mut requests = Vec::new();
        let mut names = Vec::new();
        for position in 0..self.one_of([1, 2, 2, 3]) - index {
            let name = format!("r{position}");
            if self.one_in(3) {
                let mut subrequests = Vec::new();
                for position in 0..self.random.usize(2..=3) {
                    let mut subrequest = self.request(position == 0);
                    subrequest["name"] = json!(format!("s{position}"));
                    names.push(format!("{name}/s{position}"));
                    subrequests.push(subrequest);
                }
                requests.push(json!({ "name": name, "firstAvailable": subrequests }));
            } else {
                let mut request = self.request(true);
                if is_last && !self.has_counters && !self.has_shares && self.one_in(4) {
                    request["adminAccess"] = json!(true);
                }
                requests.push(json!({ "name": name, "exactly": request }));
            }
            names.push(name);
        }

        let mut constraints = Vec::new();
        for (is_wanted, relation) in
            [(self.has_match, "matchAttribute"), (self.has_distinct, "distinctAttribute")]
        {
            if is_wanted {
                let attribute =
                    format!("{}/{}", self.driver.clone(), self.one_of(["numa", "numa", "size", "index"]));
                constraints.push(json!({ relation: attribute, "requests": self.some_of(&names) }));
            }
        }
        let opaque = json!({ "driver": self.driver, "parameters": { "tag": "claim" } });
        let config = json!([{ "requests": self.some_of(&names), "opaque": opaque }]);
        let devices = json!({ "requests": requests, "constraints": constraints, "config": config });
        self.object("ResourceClaim", &format!("claim-{index}"), json!({ "devices": devices }))
    }

    fn some_of(&mut self, names: &[String]) -> Vec<String> {
        let stands_for_all = self.one_in(2);
        names.iter().filter(|_| !stands_for_all && self.random.bool()).cloned().collect()
    }

    fn request(&mut self, is_first_choice: bool) -> Value {
        let class = self.one_of(["any", "any", "large"]);
        // The selector keeps out those devices of other cases that are for all nodes.
        let mut request = json!({ "deviceClassName": class, "selectors": [self.selector("index >= 0")] });
        let only_one = self.has_shares || self.has_distinct;
        if is_first_choice && !only_one && !self.has_match && !self.has_spanning_pool && self.one_in(3) {
            let first = self.random.usize(..self.devices);
            let bounds = [format!("index >= {first}"), format!("index < {}", first + MAX_COUNT)];
            request["allocationMode"] = json!("All");
            request["selectors"] = json!(bounds.map(|bound| self.selector(&bound)));
        } else {
            request["count"] = json!(if only_one { 1 } else { self.one_of([1, 1, 1, 2, 2, MAX_COUNT]) });
            if self.one_in(4) {
                let comparison = self.one_of(["size < 3", "size == 2", "index >= 2"]);
                request["selectors"] = json!([self.selector(comparison)]);
            }
        }
        if self.one_in(if self.has_shares { 1 } else { 6 }) && !self.one_in(4) {
            request["capacity"] = json!({ "requests": { "bandwidth": self.amount(1..=8) } });
        }
        if self.has_taints && self.one_in(2) {
            let taint = self.taint();
            let toleration = self.one_of([
                json!({ "operator": "Exists" }),
                json!({ "operator": "Exists", "effect": taint["effect"] }),
                json!({ "operator": "Exists", "key": taint["key"] }),
                json!({ "operator": "Equal", "key": taint["key"], "value": taint["value"] }),
            ]);
            request["tolerations"] = json!([toleration]);
        }
        request
    }
}
