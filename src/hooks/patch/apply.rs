//! Carries operations out, on the thread of their run.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Action, Operation, Target, Verb};
use crate::base::threads::Backoff;
use crate::hooks::error::RunFailed;
use crate::hooks::filter::{Filters, discreet, restore_numbers};
use crate::kube::{Api, ApiError, ApiPath, CONFLICT, NOT_FOUND, ServedKind, despite_conflicts, version_of};

const LONGEST_DELETION: Duration = Duration::from_secs(20);
const POLLS: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_secs(1) };

struct Applier<'a> {
    api: &'a Api,
    filters: &'a mut Filters,
    must_end: &'a dyn Fn() -> bool,
    kinds: HashMap<(Option<String>, String), Result<ServedKind, ApiError>>,
}

/// An operation that fails does not stop the rest, and nothing is undone.
pub fn apply(
    operations: &[Operation],
    api: &Api,
    filters: &mut Filters,
    must_end: &dyn Fn() -> bool,
) -> Result<(), RunFailed> {
    let mut applier = Applier { api, filters, must_end, kinds: HashMap::new() };
    let mut errors = Vec::new();
    for operation in operations {
        let result = match must_end() {
            true => Err(ApiError::unanswered(
                "the run's time was up; raise its timeout, or write fewer operations".to_owned(),
            )),
            false => applier.carry_out(operation),
        };
        if let Err(error) = result {
            errors.push(format!("its {operation} failed: {error}"));
        }
    }
    match &errors[..] {
        [] => Ok(()),
        [only] => Err(RunFailed(only.clone())),
        [first, rest @ ..] => {
            Err(RunFailed(format!("{first}. So did {} more of its operations", rest.len())))
        }
    }
}

impl Applier<'_> {
    fn carry_out(&mut self, operation: &Operation) -> Result<(), ApiError> {
        let Target { api_version, kind, namespace, name, subresource } = &operation.target;
        let find = || self.api.find_kind(api_version.as_deref(), kind);
        let kind = self.kinds.entry((api_version.clone(), kind.clone())).or_insert_with(find).clone()?;
        if kind.is_namespaced && namespace.is_empty() {
            return Err(ApiError::unanswered(format!("a {} is in a namespace; say which", kind.name)));
        }
        let path =
            kind.path.within(if kind.is_namespaced { namespace } else { "" }).named(name).part(subresource);
        let result = match &operation.action {
            Action::Create(object) => self.create(&path, operation.verb, object.clone()),
            Action::Delete(propagation) => self.delete(&path, propagation, operation.verb == Verb::Delete),
            Action::Patch(patch) => self.api.patch_blindly(&path, patch).map(drop),
            Action::Filter(filter) => despite_conflicts(|| self.filter(&path, &kind.name, filter)),
        };
        match result {
            Err(error) if error.is(NOT_FOUND) && operation.ignores_missing => Ok(()),
            // The server quotes the whole object that it cannot decode.
            Err(ApiError { code: Some(code @ (400 | 422 | 500)), .. }) if kind.name == "Secret" => {
                Err(ApiError::unanswered(format!(
                    "the API server's answer, with status {code}, may quote the Secret; try it with kubectl"
                )))
            }
            result => result,
        }
    }

    fn create(&self, path: &ApiPath, verb: Verb, mut object: Value) -> Result<(), ApiError> {
        // An object that was copied from a context has a version and a UID, which a new object must not have.
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.retain(|key, _| !matches!(&**key, "resourceVersion" | "uid"));
        }
        match (self.api.create::<Value>(path, &object), verb) {
            (Err(error), Verb::CreateIfNotExists) if error.is(CONFLICT) => Ok(()),
            (Err(error), Verb::CreateOrUpdate) if error.is(CONFLICT) => despite_conflicts(|| {
                let Some(live) = self.api.get(path)? else {
                    return self.api.create::<Value>(path, &object).map(drop);
                };
                let mut successor = object.clone();
                successor["metadata"]["resourceVersion"] = version_of(&live).into();
                self.api.replace(path, &successor).map(drop)
            }),
            (result, _) => result.map(drop),
        }
    }

    fn delete(&self, path: &ApiPath, propagation: &str, waits: bool) -> Result<(), ApiError> {
        let Some(deleted) = self.api.delete_in_manner(path, propagation)?.filter(|_| waits) else {
            return Ok(());
        };
        let began = Instant::now();
        let mut polls = 0;
        while self
            .api
            .get::<Value>(path)?
            .is_some_and(|it| it["metadata"]["uid"] == deleted["metadata"]["uid"])
        {
            if began.elapsed() > LONGEST_DELETION || (self.must_end)() {
                let waited = began.elapsed().as_secs();
                return Err(ApiError::unanswered(format!(
                    "it is still there after {waited} s; see its finalizers, or use DeleteInBackground"
                )));
            }
            polls += 1;
            std::thread::sleep(POLLS.after(polls));
        }
        Ok(())
    }

    fn filter(&mut self, path: &ApiPath, kind: &str, filter: &str) -> Result<(), ApiError> {
        let message = "there is no such object; create it, or set ignoreMissingObject".to_owned();
        let live: Value = self.api.get(path)?.ok_or(ApiError { code: Some(NOT_FOUND), message })?;
        let changed = self.filters.apply(filter, &live.to_string());
        let mut changed = changed
            .map_err(|error| ApiError::unanswered(format!("its jqFilter {}", discreet(&error, kind))))?;
        if !changed["metadata"].is_object() {
            return Err(ApiError::unanswered(
                "its jqFilter gave no object with metadata; have it give the whole object".to_owned(),
            ));
        }
        restore_numbers(&mut changed, &live);
        changed["metadata"]["resourceVersion"] = version_of(&live).into();
        if changed == live { Ok(()) } else { self.api.replace(path, &changed).map(drop) }
    }
}
