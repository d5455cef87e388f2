//! A container's environment: ConfigMaps, Secrets, the downward API and `$(VAR)`.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::workload::{Container, Workload};
use super::{Machine, Planner, spec};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::install::plan::ObjectId;
use crate::install::text::{Fact, Facts, Text};
use crate::kube::Size;

/// Linux takes no longer argument or variable.
const MAX_VALUE_BYTES: usize = 128 << 10;

pub type Variables = BTreeMap<String, Text>;

/// The values of a ConfigMap or a Secret, by key.
pub type Data = BTreeMap<String, Vec<u8>>;

impl Planner<'_> {
    pub(super) fn variables(
        &mut self,
        workload: &Workload,
        container: &Container,
    ) -> Result<Variables, Invalid> {
        let mut variables = Variables::new();
        for source in &container.spec.env_from {
            for (kind, reference) in [("ConfigMap", &source.config_map_ref), ("Secret", &source.secret_ref)] {
                let Some(reference) = reference else { continue };
                let id = ObjectId::new(kind, &workload.id.namespace, &reference.name);
                for (key, bytes) in self.data(&id, reference.optional)?.unwrap_or_default() {
                    variables.insert(format!("{}{key}", source.prefix), self.value_in(&id, &key, bytes)?);
                }
            }
        }
        for variable in &container.spec.env {
            let value = self.value_of(variable, &variables, workload, container);
            if let Some(value) =
                value.map_err(|error| Invalid(format!("env {}: {error}", clipped(&variable.name))))?
            {
                variables.insert(variable.name.clone(), value);
            }
        }
        let is_name = |name: &String| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && !"=,#".contains(c))
        };
        match variables.keys().find(|name| !is_name(name)) {
            Some(name) => Err(Invalid(format!(
                "the variable name {:?} is not valid; use printable ASCII without spaces, '=', ',' and '#'",
                clipped(name)
            ))),
            None => Ok(variables),
        }
    }

    /// Returns `None` for an optional value that is absent.
    fn value_of(
        &mut self,
        variable: &spec::Variable,
        earlier: &Variables,
        workload: &Workload,
        container: &Container,
    ) -> Result<Option<Text>, Invalid> {
        let from = &variable.value_from;
        let (kind, reference) = match from {
            spec::ValueFrom { field_ref: Some(field), .. } => return self.field(field, workload).map(Some),
            spec::ValueFrom { resource_field_ref: Some(field), .. } => {
                return resource_field(field, workload, Some(container), self.machine).map(Some);
            }
            spec::ValueFrom { config_map_key_ref: Some(reference), .. } => ("ConfigMap", reference),
            spec::ValueFrom { secret_key_ref: Some(reference), .. } => ("Secret", reference),
            _ => return self.expand(&variable.value, earlier).map(Some),
        };
        let id = ObjectId::new(kind, &workload.id.namespace, &reference.name);
        let mut data = self.data(&id, reference.optional)?;
        match data.as_mut().and_then(|data| data.remove(&reference.key)) {
            Some(bytes) => self.value_in(&id, &reference.key, bytes).map(Some),
            None if reference.optional => Ok(None),
            None => {
                if data.is_some() {
                    self.note_missing_key(&id, &reference.key);
                }
                Ok(Some(Text::plain(&format!("<missing: {} in the {id}>", clipped(&reference.key)))))
            }
        }
    }

    fn value_in(&self, id: &ObjectId, key: &str, bytes: Vec<u8>) -> Result<Text, Invalid> {
        let value =
            String::from_utf8(bytes).ok().filter(|it| !it.contains('\0') && it.len() < MAX_VALUE_BYTES);
        let value = value.ok_or_else(|| {
            let limit = MAX_VALUE_BYTES >> 10;
            Invalid(format!(
                "{} in the {id} is not text of up to {limit} KiB; mount it as a file",
                clipped(key)
            ))
        })?;
        Ok(if id.kind == "Secret" { Text::secret(value) } else { Text::plain(&self.rerooted(&value)) })
    }

    /// Replaces each `$(NAME)` of a known variable, and each `$$` with `$`, as kubelet does.
    pub(super) fn expand(&mut self, written: &str, variables: &Variables) -> Result<Text, Invalid> {
        if written.contains('\0') {
            return Err(Invalid("a value has a NUL character; remove it".into()));
        }
        let written = self.rerooted(written);
        let mut rest = written.as_str();
        let mut result = Text::default();
        let mut length = 0;
        while !rest.is_empty() {
            let (piece, after) = first_piece(rest, variables);
            length += piece.filled(&Facts::new()).len();
            self.count(piece.size())?;
            if length.max(rest.len()) > MAX_VALUE_BYTES {
                return Err(Invalid(format!(
                    "a value is longer than {} KiB; shorten it",
                    MAX_VALUE_BYTES >> 10
                )));
            }
            result.append(&piece);
            rest = after;
        }
        Ok(result)
    }

    /// Returns `None` if there is no such object. It is then noted as missing, unless it is optional.
    pub(super) fn data(&mut self, id: &ObjectId, is_optional: bool) -> Result<Option<Data>, Invalid> {
        let given = self.usable(id);
        let Some(content) = given.cloned().or_else(|| (self.machine.stored)(id)) else {
            if !is_optional {
                self.missing.insert(format!("the {}", clipped(&id.to_string())));
            }
            return Ok(None);
        };
        let (encoded, plain) =
            if id.kind == "Secret" { ("data", "stringData") } else { ("binaryData", "data") };
        let mut data = Data::new();
        for field in [encoded, plain] {
            for (key, value) in content[field].as_object().into_iter().flatten() {
                let fault = |what| Invalid(format!("{id}: {field}.{} is not {what}", clipped(key)));
                let value = if value.is_null() {
                    ""
                } else {
                    value.as_str().ok_or_else(|| fault("text; quote it"))?
                };
                self.count(key.len() + value.len())?;
                let bytes = match field == encoded {
                    true => STANDARD
                        .decode(value.replace(['\r', '\n'], ""))
                        .map_err(|_| fault("base64; encode it"))?,
                    false => value.into(),
                };
                data.insert(key.clone(), bytes);
            }
        }
        Ok(Some(data))
    }

    pub(super) fn note_missing_key(&mut self, id: &ObjectId, key: &str) {
        self.missing.insert(format!("the key {} in the {id}", clipped(key)));
    }

    /// The value of one field of the downward API.
    pub(super) fn field(&mut self, field: &spec::FieldRef, workload: &Workload) -> Result<Text, Invalid> {
        let spec::Metadata { labels, annotations } = &workload.metadata;
        let lines = |map: &BTreeMap<String, String>| {
            let lines: Vec<_> =
                map.iter().map(|(key, value)| format!("{key}={}", Value::from(&**value))).collect();
            Text::plain(&lines.join("\n"))
        };
        let entry =
            |map: &BTreeMap<String, String>, key| Text::plain(map.get(key).map_or("", String::as_str));
        let path = field.field_path.as_str();
        let subscripted = path.strip_suffix("']").and_then(|path| path.split_once("['"));
        let value = match (path, subscripted) {
            ("metadata.name", _) => Text::plain(&workload.id.name),
            ("metadata.namespace", _) => Text::plain(&workload.id.namespace),
            ("metadata.uid", _) => Text::fact(Fact::PodUid),
            ("metadata.labels", _) => lines(labels),
            ("metadata.annotations", _) => lines(annotations),
            (_, Some(("metadata.labels", key))) => entry(labels, key),
            (_, Some(("metadata.annotations", key))) => entry(annotations, key),
            ("spec.nodeName", _) => Text::fact(Fact::NodeName),
            ("spec.serviceAccountName", _) => Text::plain(workload.account_name()),
            ("status.hostIP" | "status.hostIPs", _) => Text::fact(Fact::HostIp),
            ("status.podIP" | "status.podIPs", _) if workload.spec.host_network => Text::fact(Fact::HostIp),
            ("status.podIP" | "status.podIPs", _) => Text::fact(Fact::PodIp),
            _ => {
                return Err(Invalid(format!(
                    "the downward API has no field {:?}; correct it",
                    clipped(path)
                )));
            }
        };
        self.count(value.size())?;
        Ok(value)
    }
}

/// Returns what the start of `text` stands for, and the rest of `text`.
fn first_piece<'a>(text: &'a str, variables: &Variables) -> (Text, &'a str) {
    if let Some(rest) = text.strip_prefix("$$") {
        return (Text::plain("$"), rest);
    }
    if let Some((name, rest)) = text.strip_prefix("$(").and_then(|rest| rest.split_once(')')) {
        let value = match (variables.get(name), name) {
            (Some(value), _) => value.clone(),
            (None, "KUBERNETES_SERVICE_HOST") => Text::fact(Fact::ApiHost),
            (None, "KUBERNETES_SERVICE_PORT") => Text::fact(Fact::ApiPort),
            (None, _) => Text::plain(&format!("$({name})")),
        };
        return (value, rest);
    }
    let next_dollar = text.match_indices('$').map(|(index, _)| index).find(|index| *index > 0);
    let (plain, rest) = text.split_at(next_dollar.unwrap_or(text.len()));
    (Text::plain(plain), rest)
}

/// Returns `None` for a quantity that is absent or zero.
pub fn quantity(written: &Value) -> Result<Option<Size>, Invalid> {
    let text = match written {
        Value::Null => return Ok(None),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let size: Size = text.parse().map_err(|_| {
        Invalid(format!("{:?} is not a quantity; write it like 100m or 64Mi", clipped(&text)))
    })?;
    Ok(Some(size).filter(|size| size.billionths() > 0))
}

/// A container's limit or request, in units of the divisor. A limit that is absent is all that the machine has.
pub fn resource_field(
    field: &spec::ResourceFieldRef,
    workload: &Workload,
    own: Option<&Container>,
    machine: &Machine,
) -> Result<Text, Invalid> {
    let named = |name: &String| workload.containers.iter().find(|it| it.spec.name == *name);
    let container = field.container_name.as_ref().and_then(named).or(own);
    let container = container
        .ok_or_else(|| Invalid("resourceFieldRef names no container of the pod; correct it".into()))?;
    let (list, resource) = field.resource.split_once('.').unwrap_or_default();
    let limit = &container.resources["limits"][resource];
    // A request that is absent equals the limit.
    let amount = quantity(container.resources[list].get(resource).unwrap_or(limit))?;
    let divisor = quantity(&field.divisor)?.unwrap_or(Size::from_bytes(1));
    let amount = match (amount, list, resource) {
        (Some(amount), ..) => amount,
        (None, "limits", "cpu") => Size::from_bytes(machine.cores),
        (None, "limits", "memory") => Size::from_bytes(machine.memory_bytes),
        (None, ..) => Size::default(),
    };
    Ok(Text::plain(&amount.billionths().div_ceil(divisor.billionths()).to_string()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn each_reference_is_filled_in_once(pieces in prop::collection::vec(select(&[
            ("$(A)", "$(B)"), ("$$", "$"), ("$$(A)", "$(A)"), ("$(C)", "$(C)"), ("$()", "$()"), ("$é", "$é"), (")", ")"), ("a", "a"),
        ]), 0..6)) {
            let variables = Variables::from([("A".into(), Text::plain("$(B)")), ("B".into(), Text::plain("wrong"))]);
            let (written, want): (String, String) = pieces.into_iter().unzip();
            let mut rest = written.as_str();
            let mut filled = String::new();
            while !rest.is_empty() {
                let (piece, after) = first_piece(rest, &variables);
                filled += &piece.filled(&Facts::new());
                rest = after;
            }
            prop_assert_eq!(filled, want);
        }
    }
}
