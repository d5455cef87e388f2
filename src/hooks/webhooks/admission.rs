//! Answers an AdmissionReview.

use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::mailbox::{Mailbox, first_value};
use super::routes::Route;
use super::server::{MARGIN, Review};
use crate::base::text::{clipped, printable};
use crate::hooks::config::Admission;
use crate::hooks::context;
use crate::hooks::error::RunFailed;

const FORBIDDEN: u16 = 403;
const INTERNAL_ERROR: u16 = 500;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    allowed: Option<bool>,
    message: Option<String>,
    warnings: Option<Vec<String>>,
    patch: Option<String>,
}

/// Returns the review's `response`, without its UID.
pub fn admit(
    mailbox: &Mailbox,
    route: &Route,
    admission: &Admission,
    review: &Review,
    began: Instant,
) -> Value {
    let Route { hook, binding } = route;
    let context = context::of_admission(binding, admission.is_mutating, &review.request);
    let mut answer = Answer::default();
    let mut denies = false;
    let deadline = began + admission.timeout - MARGIN;
    let ran = mailbox.run(route, &context, deadline, review.is_dry_run, &mut |responses| {
        answer = first_value("ADMISSION_RESPONSE_PATH", &responses.admission)?;
        denies = answer.allowed != Some(true);
        answer.patch = checked_patch(answer.patch.as_deref().unwrap_or_default(), admission.is_mutating)?;
        Ok(())
    });
    let Answer { message, warnings, patch, .. } = answer;
    let message = message.filter(|it| !it.is_empty());
    let warnings = warnings.unwrap_or_default();
    let denial = |code, message| json!({ "allowed": false, "warnings": warnings, "status": { "code": code, "message": message } });
    match (ran, patch) {
        // No later failure turns a denial into an admission.
        _ if denies => {
            denial(FORBIDDEN, message.unwrap_or_else(|| format!("the hook {hook} gave no reason")))
        }
        (Ok(()), None) => json!({ "allowed": true, "warnings": warnings }),
        (Ok(()), Some(patch)) => {
            json!({ "allowed": true, "warnings": warnings, "patchType": "JSONPatch", "patch": patch })
        }
        (Err(error), _) => {
            let said = message.map(|message| format!(". It said: {}", clipped(&message))).unwrap_or_default();
            let error = format!("hook {hook}: {error}{said}");
            match admission.ignores_failure {
                // The server passes over a warning that has a line break.
                true => json!({ "allowed": true, "warnings": [printable(&error)] }),
                false => denial(INTERNAL_ERROR, error),
            }
        }
    }
}

/// Checks the patch and removes its whitespace, since the `base64` program wraps its output into lines.
fn checked_patch(written: &str, is_mutating: bool) -> Result<Option<String>, RunFailed> {
    let patch = String::from_iter(written.split_ascii_whitespace());
    let steps =
        STANDARD.decode(&patch).ok().and_then(|json| serde_json::from_slice::<Vec<IgnoredAny>>(&json).ok());
    match steps {
        _ if patch.is_empty() => Ok(None),
        _ if !is_mutating => {
            Err(RunFailed("it gave a patch, which only kubernetesMutating may; bind it with that".into()))
        }
        None => Err(RunFailed(
            "its patch is not a JSON array in base64; encode a JSON Patch with `base64 -w0`".into(),
        )),
        Some(_) => Ok(Some(patch)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(200))]

        #[test]
        fn a_patch_may_be_wrapped_at_any_width(steps in prop::collection::vec(any::<i32>(), 0..30), width in 1..80usize, end in "\r?\n") {
            let patch = STANDARD.encode(serde_json::to_string(&steps)?);
            let wrapped = patch.as_bytes().chunks(width).map(|line| String::from_utf8_lossy(line) + &*end);
            prop_assert_eq!(checked_patch(&String::from_iter(wrapped), true), Ok(Some(patch)));
        }
    }
}
