//! Gathers the rules that the manifests bind to a service account.

use serde_json::Value;

use super::{Planner, spec};
use crate::base::error::Invalid;
use crate::install::plan::ObjectId;
use crate::kube::items;
use crate::kube::json::text;
use crate::kube::server::{Account, Rule};

/// The server reads all of an account's rules for each request.
const MAX_RULES: usize = 1000;

impl Planner<'_> {
    pub(super) fn account(&mut self, id: &ObjectId) -> Result<Account, Invalid> {
        let mut rules = Vec::new();
        let is_left_out = self.manifests.get(id).is_some() && self.usable(id).is_none();
        let bindings =
            self.manifests.iter().filter(|(it, _)| matches!(&*it.kind, "RoleBinding" | "ClusterRoleBinding"));
        for (binding, content) in bindings {
            let is_bound = items(&content["subjects"]).iter().any(|subject| includes(subject, binding, id));
            if !is_bound || is_left_out || self.usable(binding).is_none() {
                continue;
            }
            let reference = &content["roleRef"];
            let role = ObjectId::new(text(&reference["kind"]), &binding.namespace, text(&reference["name"]));
            let is_new = self.used.insert(binding.clone());
            let Some(given) = self.rules_of(&role)? else {
                if is_new {
                    self.leave_out_object(binding, "its role is not in the manifests");
                }
                continue;
            };
            let namespace = Some(binding.namespace.clone()).filter(|namespace| !namespace.is_empty());
            rules.extend(given.into_iter().map(|rule| Rule { namespace: namespace.clone(), ..rule }));
            if rules.len() > MAX_RULES {
                return Err(Invalid(format!("the {id} has more than {MAX_RULES} rules; merge some of them")));
            }
        }
        Ok(Account { name: format!("{}/{}", id.namespace, id.name), rules })
    }

    /// Returns `None` if there is no such role.
    fn rules_of(&mut self, role: &ObjectId) -> Result<Option<Vec<Rule>>, Invalid> {
        let Some(content) = self.usable(role) else {
            // Every cluster has this role.
            let is_admin = role.kind == "ClusterRole"
                && role.name == "cluster-admin"
                && self.manifests.get(role).is_none();
            return Ok(is_admin.then(|| vec![Rule::for_everything()]));
        };
        if self.used.insert(role.clone()) && !content["aggregationRule"].is_null() {
            self.leave_out_fields(&["aggregationRule".to_owned()], &role.name);
        }
        let mut rules = Value::from(items(&content["rules"]));
        spec::prune(&mut rules);
        self.count(rules.to_string().len())?;
        let (rules, _) = spec::read(&rules).map_err(|error| Invalid(format!("{role}: rules{error}")))?;
        Ok(Some(rules))
    }
}

/// Whether the subject of a binding is the account, or a group of which it is a member.
fn includes(subject: &Value, binding: &ObjectId, ObjectId { namespace, name, .. }: &ObjectId) -> bool {
    let named = text(&subject["name"]);
    match text(&subject["kind"]) {
        "ServiceAccount" => {
            let within = Some(text(&subject["namespace"])).filter(|it| !it.is_empty());
            named == name && within.unwrap_or(&binding.namespace) == namespace
        }
        "User" => named == format!("system:serviceaccount:{namespace}:{name}"),
        "Group" => {
            matches!(named, "system:authenticated" | "system:serviceaccounts")
                || named == format!("system:serviceaccounts:{namespace}")
        }
        _ => false,
    }
}
