//! Answers a ConversionReview, with one run for each rule of each version's chain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chain::{is_same, shortest};
use super::mailbox::{Mailbox, first_value};
use super::routes::Route;
use super::server::MARGIN;
use crate::base::text::clipped;
use crate::hooks::config::Rule;
use crate::hooks::context;
use crate::hooks::error::RunFailed;

/// The API server's own timeout for a conversion.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, Serialize)]
pub struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired: String,
    objects: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Answer {
    converted_objects: Option<Vec<Value>>,
    failed_message: Option<String>,
}

/// Returns the review's `response`, without its UID.
pub fn convert(mailbox: &Mailbox, path: &str, request: Request, began: Instant) -> Value {
    match convert_all(mailbox, path, request, began + TIMEOUT - MARGIN) {
        Ok(objects) => json!({ "result": { "status": "Success" }, "convertedObjects": objects }),
        Err(RunFailed(message)) => json!({ "result": { "status": "Failure", "message": message } }),
    }
}

fn convert_all(
    mailbox: &Mailbox,
    path: &str,
    request: Request,
    deadline: Instant,
) -> Result<Vec<Value>, RunFailed> {
    let Request { uid, desired, mut objects } = request;
    let mut positions = BTreeMap::<_, Vec<_>>::new();
    for (position, object) in objects.iter().enumerate().filter(|(_, it)| version(it) != desired) {
        positions.entry(version(object).to_owned()).or_default().push(position);
    }
    for (from, positions) in positions {
        let chain = mailbox.find(deadline, |routes| {
            let rules = routes.conversions.get(path)?;
            let chain = shortest(rules.iter().map(|(rule, _)| rule), &from, &desired)?;
            // The chain is empty if one of the versions lacks its group, and then converts nothing.
            (!chain.is_empty())
                .then(|| Vec::from_iter(chain.into_iter().map(|position| rules[position].clone())))
        });
        let no_chain = || {
            RunFailed(clipped(&format!(
                "no hook's rules lead from {from} to {desired}; add one, or see `nodeplug get hooks`"
            )))
        };
        // A hook gets only the objects that its rule is for.
        let taken = positions.iter().map(|position| objects[*position].take()).collect();
        let mut part = Request { uid: uid.clone(), desired: desired.clone(), objects: taken };
        for (rule, route) in chain.ok_or_else(no_chain)? {
            if part.objects.iter().any(|object| version(object) != desired) {
                part.objects = step(mailbox, &rule, &route, &part, deadline)?;
            }
        }
        for (position, object) in positions.into_iter().zip(part.objects) {
            objects[position] = object;
        }
    }
    Ok(objects)
}

fn step(
    mailbox: &Mailbox,
    rule: &Rule,
    route: &Route,
    request: &Request,
    deadline: Instant,
) -> Result<Vec<Value>, RunFailed> {
    let context = context::of_conversion(&route.binding, rule, request);
    let mut answer = Answer::default();
    let ran = mailbox.run(route, &context, deadline, false, &mut |responses| {
        answer = first_value("CONVERSION_RESPONSE_PATH", &responses.conversion)?;
        answer.failed_message.take_if(|message| message.is_empty());
        let given = request.objects.len();
        let converted = answer.converted_objects.as_deref().unwrap_or_default();
        let mut versions = converted.iter().map(version);
        // The API server takes only the very version that it has asked for, with its group.
        let is_last = is_same(&rule.to_version, &request.desired);
        let is_right = |it: &str| it == request.desired || (!is_last && is_same(it, &rule.to_version));
        match versions.find(|it| !is_right(it)) {
            _ if answer.failed_message.is_some() => Ok(()),
            _ if converted.len() != given => Err(RunFailed(format!(
                "it gave {} convertedObjects for {given}; give one for each, in order",
                converted.len()
            ))),
            Some(other) => Err(RunFailed(format!(
                "it gave an object of {:?}; set its apiVersion to {}",
                clipped(other),
                clipped(if is_last { &request.desired } else { &rule.to_version })
            ))),
            None => Ok(()),
        }
    });
    match (ran, answer.failed_message) {
        (Ok(()), None) => Ok(answer.converted_objects.unwrap_or_default()),
        (Ok(()), Some(message)) => Err(RunFailed(message)),
        (Err(error), None) => Err(RunFailed(format!("hook {}: {error}", route.hook))),
        (Err(error), Some(message)) => {
            Err(RunFailed(format!("hook {}: {error}. It said: {message}", route.hook)))
        }
    }
}

fn version(object: &Value) -> &str {
    object["apiVersion"].as_str().unwrap_or_default()
}
