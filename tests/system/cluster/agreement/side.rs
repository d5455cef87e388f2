//! One of the two servers. Its answers are reduced to what both must agree on.

use std::collections::{BTreeSet, HashMap};
use std::thread::{self, JoinHandle};

use serde_json::{Value, json};

use super::objects::{KINDS, Kind, NAMESPACES};
use super::requests::{BINARY, CURRENT_UID, CURRENT_VERSION, NEXT_PAGE, Request};
use crate::support::api::version_of;
use crate::support::*;

/// The name of the object that ends each watch.
const LAST: &str = "the-last";

pub struct Side {
    api: ApiClient,
    /// Each object as it was last shown, by its path.
    shown: HashMap<String, Value>,
    /// The path of the latest list that has a further page, and the token for that.
    pub next_page: Option<(String, String)>,
    /// A number for each UID and version, in the order in which they have appeared.
    numbers: HashMap<String, usize>,
    /// The versions in which only `managedFields` has changed, each with the last one before that changed more.
    same_versions: HashMap<String, String>,
}

pub struct Watch {
    /// With its query.
    pub path: String,
    events: JoinHandle<Vec<Value>>,
}

impl Side {
    pub fn new(api: ApiClient) -> Self {
        Self {
            api,
            shown: HashMap::new(),
            next_page: None,
            numbers: HashMap::new(),
            same_versions: HashMap::new(),
        }
    }

    pub fn send(&mut self, request: &Request) -> Value {
        let token = self.next_page.as_ref().map_or("", |(_, token)| token);
        let query = request.query.iter().map(|(name, value)| (name, value.replace(NEXT_PAGE, token)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let uri = format!("{}?{query}", request.path);
        let is_change = ["PUT", "PATCH"].contains(&request.method);
        let earlier =
            is_change.then(|| self.api.send("GET", &request.path, &Value::Null)).filter(|it| it.0 == 200);
        let (code, mut body) =
            self.api.raw(request.method, &uri, request.content_type, &self.filled_in(request));
        if code >= 300 {
            // The real server stops at the first group of an Event's faults.
            let causes =
                items(&body["details"]["causes"]).iter().filter(|_| !request.path.contains("/events"));
            let fields = causes.filter_map(|cause| cause["field"].as_str()).filter(|field| *field != "patch");
            // The real server gives this field the path that it had in an older version.
            let fields: BTreeSet<_> =
                fields.map(|it| if it.ends_with(".adminAccess") { "adminAccess" } else { it }).collect();
            return json!({ "code": code, "reason": body["reason"], "fields": fields });
        }

        let is_dry_run = query.contains("dryRun");
        if body["items"].is_array() {
            let metadata = &mut body["metadata"];
            if request.query.iter().any(|(name, _)| *name == "limit") {
                self.next_page =
                    metadata["continue"].as_str().map(|token| (request.path.clone(), token.to_owned()));
            }
            *metadata = json!([metadata["continue"].is_string(), metadata["remainingItemCount"]]);
        } else if let Some(name) = body["metadata"]["name"].as_str().filter(|_| !is_dry_run) {
            let path = if request.method == "POST" {
                format!("{}/{name}", request.path)
            } else {
                request.path.clone()
            };
            self.shown.insert(path.trim_end_matches("/status").to_owned(), body.clone());
            if let Some((_, earlier)) = earlier {
                self.note_change(&earlier, &body);
            }
        }
        if request.method == "DELETE" || is_dry_run {
            // The real server gives a version that depends on its storage, and a dry run has none that counts.
            body["metadata"].as_object_mut().map(|metadata| metadata.remove("resourceVersion"));
        }
        self.reduce(&mut body);
        json!({ "code": code, "body": body })
    }

    /// Only the real server records who has set which field, and a change to that is a new version there.
    fn note_change(&mut self, earlier: &Value, object: &Value) {
        let bare = |object: &Value| {
            let mut object = object.clone();
            object["metadata"]["managedFields"] = Value::Null;
            object["metadata"]["resourceVersion"] = Value::Null;
            object
        };
        let has_other_managers = earlier["metadata"]["managedFields"] != object["metadata"]["managedFields"];
        if has_other_managers && bare(earlier) == bare(object) {
            let earlier_version = version_of(earlier).to_owned();
            let first = self.same_versions.get(&earlier_version).cloned().unwrap_or(earlier_version);
            self.same_versions.insert(version_of(object).to_owned(), first);
        }
    }

    fn filled_in(&self, request: &Request) -> Vec<u8> {
        let Ok(text) = str::from_utf8(&request.body) else { return request.body.clone() };
        let shown = |field| {
            self.shown.get(&request.path).and_then(|it| it["metadata"][field].as_str()).unwrap_or("1")
        };
        text.replace(CURRENT_VERSION, shown("resourceVersion")).replace(CURRENT_UID, shown("uid")).into()
    }

    /// Returns the object in the binary form, if it could be created.
    pub fn encode(&self, collection: &str, object: &Value) -> Option<Vec<u8>> {
        let client = self.api.accepting(BINARY);
        let path = format!("{collection}?dryRun=All");
        let mut response = client.try_raw("POST", &path, api::JSON, object.to_string().as_bytes()).unwrap();
        response.status().is_success().then(|| response.body_mut().read_to_vec().unwrap())
    }

    /// Replaces what each server makes up by itself.
    fn reduce(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.reduce(item)),
            Value::Object(fields) => {
                fields.retain(|name, field| name != "managedFields" && !field.is_null());
                // Only later releases give a DeviceTaintRule a status.
                if fields.get("spec").is_some_and(|spec| spec["taint"].is_object()) {
                    fields.remove("status");
                }
                fields.sort_keys();
                for (name, field) in fields {
                    match (name.as_str(), field.as_str()) {
                        ("uid" | "resourceVersion", Some(text)) => {
                            let text = self.same_versions.get(text).map_or(text, String::as_str);
                            let next = self.numbers.len();
                            *field = (*self.numbers.entry(text.to_owned()).or_insert(next)).into();
                        }
                        ("creationTimestamp" | "deletionTimestamp" | "timeAdded", Some(_)) => {
                            *field = "set".into()
                        }
                        _ => self.reduce(field),
                    }
                }
            }
            _ => {}
        }
    }

    /// Opens one watch of all objects, and one of those that have a label.
    pub fn watch(&self, kind: &Kind) -> [Watch; 2] {
        let path = kind.path(Some(NAMESPACES[0]));
        let version = self.api.get(&path)["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
        ["", "tier%3Dx"].map(|selector| {
            let path = format!("{path}?resourceVersion={version}&labelSelector={selector}");
            let events = self.api.watch(&path).take_while(|it| it["object"]["metadata"]["name"] != LAST);
            Watch { path, events: thread::spawn(|| events.collect()) }
        })
    }

    pub fn end_watches(&mut self) {
        for kind in &KINDS {
            let mut object = super::objects::yaml(kind.examples[0]);
            object["metadata"] = json!({ "name": LAST, "labels": { "tier": "x" } });
            self.api.create(&kind.path(Some(NAMESPACES[0])), &object);
        }
    }

    pub fn events_of(&mut self, watch: Watch) -> Vec<Value> {
        let mut events = watch.events.join().unwrap();
        events.retain(|event| !self.same_versions.contains_key(version_of(&event["object"])));
        events.iter_mut().for_each(|event| self.reduce(event));
        events
    }
}
