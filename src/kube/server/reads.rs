//! Gets and lists.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use super::Server;
use super::core::{Page, Position};
use super::error::Refusal;
use super::object::{Key, Object};
use super::owner::Message;
use super::request::{Reply, Request, Target};
use super::selection::Selection;
use super::tables::TableFormat;

impl Server {
    pub(super) fn get(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let object = self.require(&target.key())?;
        Ok(match TableFormat::asked_for(request) {
            Some(format) => {
                let metadata = json!({ "resourceVersion": object.version.to_string() });
                Reply::of(&format.table(target, metadata, &[object]))
            }
            None => Reply::json(200, object.typed_json(&target.api_version)),
        })
    }

    pub(super) fn list(&self, request: &Request, target: &Target) -> Result<Reply, Refusal> {
        let selection = selection_of(request, target)?;
        let wanted_version = request.number("resourceVersion")?;
        // As in kube-apiserver, a list that may be of any version comes whole.
        let limit = if request.parameter("resourceVersion") == "0" { 0 } else { request.number("limit")? };
        let from = start_of_list(request, wanted_version, limit)?;
        let Page { objects, version, next } =
            self.page(selection, from, limit.try_into().unwrap_or_default())?;
        if wanted_version > version {
            return Err(Refusal::future_version(wanted_version));
        }

        let mut metadata = json!({ "resourceVersion": version.to_string() });
        if let Some(next) = next {
            metadata["continue"] = URL_SAFE_NO_PAD.encode(json!(next).to_string()).into();
            if let Some(remaining) = next.remaining {
                metadata["remainingItemCount"] = remaining.into();
            }
        }
        Ok(match TableFormat::asked_for(request) {
            Some(format) => Reply::of(&format.table(target, metadata, &objects)),
            None => list_of(target, &metadata.to_string(), &objects),
        })
    }

    pub(super) fn find(&self, key: &Key) -> Result<Option<Arc<Object>>, Refusal> {
        self.ask(|reply| Message::Get(key.clone(), reply))
    }

    pub(super) fn require(&self, key: &Key) -> Result<Arc<Object>, Refusal> {
        self.find(key)?.ok_or_else(|| Refusal::not_found(key))
    }

    /// A `limit` of 0 stands for all.
    pub(super) fn page(
        &self,
        selection: Selection,
        from: Option<Position>,
        limit: usize,
    ) -> Result<Page, Refusal> {
        self.ask(|reply| Message::List(selection, from, limit, reply))?
    }
}

pub fn selection_of(request: &Request, target: &Target) -> Result<Selection, Refusal> {
    let labels = request.parameter("labelSelector");
    Ok(Selection::parse(target.kind, &target.namespace, labels, request.parameter("fieldSelector"))?)
}

pub fn list_of(target: &Target, metadata: &str, objects: &[Arc<Object>]) -> Reply {
    let kind = target.kind.name();
    let api_version = &target.api_version;
    let mut list =
        format!(r#"{{"kind":"{kind}List","apiVersion":"{api_version}","metadata":{metadata},"items":["#);
    list.reserve(objects.iter().map(|object| object.json.len() + 1).sum::<usize>() + 2);
    for (position, object) in objects.iter().enumerate() {
        if position > 0 {
            list.push(',');
        }
        list.push_str(&object.json);
    }
    Reply::json(200, list + "]}")
}

/// Returns `None` for a list of the objects as they are now.
fn start_of_list(request: &Request, version: u64, limit: u64) -> Result<Option<Position>, Refusal> {
    let token = request.parameter("continue");
    let exactly = Position { version, after: String::new(), remaining: None };
    if request.flag("sendInitialEvents").is_some() {
        return Err(Refusal::unprocessable("sendInitialEvents is only for a watch; leave it out"));
    }
    match request.parameter("resourceVersionMatch") {
        "" if !token.is_empty() && version > 0 => {
            Err(Refusal::bad_request("continue cannot go with a resourceVersion; leave that out"))
        }
        "" if !token.is_empty() => {
            let json = URL_SAFE_NO_PAD.decode(token).unwrap_or_default();
            let position = serde_json::from_slice(&json).map(Some);
            position
                .map_err(|_| Refusal::bad_request("continue is not from this server; list from the start"))
        }
        "" => Ok((version > 0 && limit > 0).then_some(exactly)),
        "Exact" if version > 0 && token.is_empty() => Ok(Some(exactly)),
        "NotOlderThan" if !request.parameter("resourceVersion").is_empty() && token.is_empty() => Ok(None),
        _ => Err(Refusal::unprocessable(
            "resourceVersionMatch must be Exact or NotOlderThan, with a resourceVersion and without continue",
        )),
    }
}
