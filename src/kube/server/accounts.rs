//! The service accounts of installed plugins, and what their roles allow.
//!
//! Each account is a file, which is written when its pod starts and removed when it stops. The server reads the file
//! at each request, so neither side has to be running for the other to start.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::error::Refusal;
use super::identity::new_token;
use super::request::{Request, Route};
use super::selection::selected_name;
use crate::base::files::write_privately;
use crate::base::layout::create_private_dir;
use crate::base::text::{clipped, is_dns_name};

const ANY: &str = "*";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// As `NAMESPACE/NAME`.
    pub name: String,
    pub rules: Vec<Rule>,
}

/// One rule of a Role or a ClusterRole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rule {
    /// Set if a RoleBinding gives the rule. It then holds only for objects in that namespace.
    pub namespace: Option<String>,
    pub api_groups: Vec<String>,
    pub resources: Vec<String>,
    /// If there are none, the rule holds for every name.
    pub resource_names: Vec<String>,
    pub verbs: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct AccountFile {
    token_digest: String,
    account: Account,
}

/// The directory of the accounts' files.
#[derive(Clone)]
pub struct Accounts(PathBuf);

impl Accounts {
    pub fn in_run_dir(run_dir: &Path) -> Self {
        Self(run_dir.join("accounts"))
    }

    /// Returns a new token for the account. It replaces any earlier token of `holder`, which must be a DNS name.
    pub fn issue(&self, holder: &str, account: &Account) -> io::Result<String> {
        let token = format!("{holder}.{}", new_token());
        let file = AccountFile { token_digest: digest(&token), account: account.clone() };
        create_private_dir(&self.0)?;
        write_privately(&self.0.join(holder), &json!(file).to_string())?;
        Ok(token)
    }

    pub fn revoke(&self, holder: &str) -> io::Result<()> {
        match fs::remove_file(self.0.join(holder)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub(super) fn behind(&self, token: &str) -> Option<Account> {
        let (holder, _) = token.rsplit_once('.').filter(|(holder, _)| is_dns_name(holder))?;
        let file: AccountFile = serde_json::from_slice(&fs::read(self.0.join(holder)).ok()?).ok()?;
        // The time that this comparison takes says nothing about the token, since it compares digests.
        (file.token_digest == digest(token)).then_some(file.account)
    }
}

fn digest(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

impl Account {
    pub(super) fn authorize(&self, request: &Request, route: &Route, verb: &str) -> Result<(), Refusal> {
        let name = match verb {
            "list" | "watch" => selected_name(request.parameter("fieldSelector")),
            _ => Some(route.name.clone()).filter(|name| !name.is_empty()),
        };
        // Kubernetes counts a namespace as lying within itself.
        let namespace = if route.plural == "namespaces" { &route.name } else { &route.namespace };
        if self.rules.iter().any(|rule| rule.allows(verb, route, namespace, name.as_deref())) {
            return Ok(());
        }
        let wish = clipped(&route.describe());
        let message =
            format!("the service account {} may not {verb} {wish}; add that to its roles", self.name);
        Err(Refusal::new(403, "Forbidden", message))
    }
}

impl Rule {
    pub fn for_everything() -> Self {
        let any = || vec![ANY.to_owned()];
        Self { api_groups: any(), resources: any(), verbs: any(), ..Self::default() }
    }

    fn allows(&self, verb: &str, route: &Route, namespace: &str, name: Option<&str>) -> bool {
        let covers = |list: &[String], wanted: &str| list.iter().any(|item| item == wanted || item == ANY);
        let covers_resource = match route.subresource.as_str() {
            "" => covers(&self.resources, &route.plural),
            part => {
                covers(&self.resources, &format!("{}/{part}", route.plural))
                    || covers(&self.resources, &format!("{ANY}/{part}"))
            }
        };
        let covers_name =
            self.resource_names.is_empty() || self.resource_names.iter().any(|it| Some(it.as_str()) == name);
        covers(&self.verbs, verb)
            && covers(&self.api_groups, &route.group)
            && covers_resource
            && covers_name
            && self.namespace.as_ref().is_none_or(|only| only == namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_may_do_what_its_rules_allow_and_no_more() {
        let rules = "
            - {apiGroups: [''], resources: [nodes], verbs: [get]}
            - {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims/status], verbs: ['*']}
            - {apiGroups: ['*'], resources: ['*/status'], verbs: [patch]}
            - {namespace: a, apiGroups: [''], resources: [secrets, namespaces, persistentvolumes], verbs: [get, list]}
            - {apiGroups: [''], resources: [configmaps], resourceNames: [own], verbs: [get, watch, create]}";
        let account = Account { name: "a/b".into(), rules: serde_saphyr::from_str(rules).unwrap() };
        let cases = [
            ("GET /api/v1/nodes/n", true),
            ("GET /api/v1/nodes", false),
            ("PATCH /api/v1/nodes/n", false),
            ("GET /api/v1/nodes/n/status", false),
            ("PATCH /api/v1/nodes/n/status", true),
            ("GET /apis/other.io/v1/nodes/n", false),
            ("DELETE /apis/resource.k8s.io/v1/resourceslices", true),
            ("PUT /apis/resource.k8s.io/v1/namespaces/x/resourceclaims/c/status", true),
            ("PUT /apis/resource.k8s.io/v1/namespaces/x/resourceclaims/c", false),
            ("GET /api/v1/namespaces/a/secrets", true),
            ("GET /api/v1/namespaces/a/secrets?watch=1", false),
            ("GET /api/v1/namespaces/b/secrets/s", false),
            ("GET /api/v1/secrets", false),
            ("GET /api/v1/secrets?fieldSelector=metadata.namespace=a", false),
            ("GET /api/v1/persistentvolumes/a", false),
            ("GET /api/v1/namespaces/a", true),
            ("GET /api/v1/namespaces/b", false),
            ("GET /api/v1/namespaces/x/configmaps/own", true),
            ("GET /api/v1/namespaces/x/configmaps/other", false),
            ("GET /api/v1/namespaces/x/configmaps?watch=1&fieldSelector=metadata.name=own", true),
            ("GET /api/v1/namespaces/x/configmaps?watch=1&fieldSelector=metadata.name!=own", false),
            ("GET /api/v1/namespaces/x/configmaps?watch=1", false),
            ("POST /api/v1/namespaces/x/configmaps?fieldSelector=metadata.name=own", false),
        ];
        for (line, is_allowed) in cases {
            let (method, uri) = line.split_once(' ').unwrap();
            let request = Request::new(method, uri, "", &[]);
            let route = Route::parse(request.path).unwrap();
            let verb = request.verb(!route.name.is_empty());
            assert_eq!(account.authorize(&request, &route, verb).is_ok(), is_allowed, "{line}");
        }
    }

    #[test]
    fn only_the_latest_token_of_a_holder_counts() {
        let dir = tempfile::tempdir().unwrap();
        let accounts = Accounts::in_run_dir(dir.path());
        let account = Account { name: "a/b".into(), rules: vec![Rule::for_everything()] };
        let old = accounts.issue("gpu.pod", &account).unwrap();
        let new = accounts.issue("gpu.pod", &account).unwrap();
        assert_eq!(accounts.behind(&new), Some(account));
        for token in [&old, "gpu.pod.", "gpu.pod", "", &format!("../accounts/{new}")] {
            assert_eq!(accounts.behind(token), None, "{token}");
        }
        accounts.revoke("gpu.pod").unwrap();
        assert_eq!(accounts.behind(&new), None);
    }
}
