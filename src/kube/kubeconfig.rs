//! Reads a kubeconfig file, and the files that it names.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::http::Uri;

use super::exec::ExecPlugin;
use super::tls::read_file;
use crate::base::text::{clipped, decoded, given, listed};
use crate::base::yaml;

const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

/// What the current context says. It has no `Debug`, since it holds secrets.
#[derive(Clone, PartialEq)]
pub struct Kubeconfig {
    pub server: Server,
    pub identity: Identity,
    pub exec: Option<ExecPlugin>,
}

#[derive(Clone, PartialEq)]
pub struct Server {
    /// Without a slash at its end.
    pub url: String,
    /// The certificate authority, in PEM. If it is unset, the system's authorities are trusted.
    pub authority: Option<Vec<u8>>,
    /// The name in its certificate, if that is not the URL's host.
    pub name: Option<ServerName<'static>>,
    pub skips_verification: bool,
    pub proxy: Option<String>,
    /// What the cluster's entry has for an exec plugin to read.
    pub exec_config: Option<Value>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Identity {
    pub token: Option<String>,
    /// The chain and its key, in PEM.
    pub certificate: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ContextEntry {
    cluster: String,
    user: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ClusterEntry {
    server: String,
    certificate_authority: Option<String>,
    certificate_authority_data: Option<String>,
    insecure_skip_tls_verify: Option<bool>,
    proxy_url: Option<String>,
    tls_server_name: Option<String>,
    extensions: Option<Vec<Value>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct UserEntry {
    client_certificate: Option<String>,
    client_certificate_data: Option<String>,
    client_key: Option<String>,
    client_key_data: Option<String>,
    /// This takes any JSON value, so that no error about a wrong type can quote the token.
    token: Option<Value>,
    #[serde(rename = "tokenFile")]
    token_file: Option<String>,
    exec: Option<ExecPlugin>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

impl Kubeconfig {
    pub fn read(file: &Path) -> Result<Self> {
        let documents = yaml::lenient_documents(&read_file(file)?).map_err(anyhow::Error::msg)?;
        // Like kubectl, we read only the first document.
        let document = &documents.first().context("it is empty; check the path")?.content;
        ensure!(
            document.get("clusters").is_some(),
            "it has no `clusters`; compare it with `kubectl config view`"
        );
        let dir = file.parent().unwrap_or(file);
        let current = match (document["current-context"].as_str(), names(document, "context")) {
            (Some(name), _) if !name.is_empty() => name,
            (_, names) if names.len() == 1 => names[0],
            _ => bail!("it has no current-context; set one with `kubectl config use-context`"),
        };
        let context: ContextEntry = entry(document, "context", current)?;
        let cluster: ClusterEntry = entry(document, "cluster", &context.cluster)?;
        let user = given(context.user).map(|name| entry::<UserEntry>(document, "user", &name)).transpose()?;
        let user = user.unwrap_or_default();

        let server = cluster.server(dir, user != UserEntry::default())?;
        // As with kubectl, no credentials are sent in the clear.
        if !server.url.starts_with("https:") {
            return Ok(Self { server, identity: Identity::default(), exec: None });
        }
        let others = ["auth-provider", "username", "password", "as", "as-uid", "as-groups", "as-user-extra"];
        refuse(&user.rest, &others, "use a client certificate, a token or an exec plugin")?;
        let exec = user.exec.clone();
        let identity = user.identity(dir)?;
        // client-go runs the plugin only for a user who has nothing else.
        let exec = exec.filter(|_| identity == Identity::default());
        Ok(Self { server, identity, exec: exec.map(|exec| exec.checked(dir)).transpose()? })
    }
}

impl ClusterEntry {
    fn server(self, dir: &Path, has_user: bool) -> Result<Server> {
        let authority = content(
            "certificate-authority",
            self.certificate_authority_data,
            self.certificate_authority,
            dir,
        )?;
        let skips_verification = self.insecure_skip_tls_verify == Some(true);
        ensure!(
            !skips_verification || authority.is_none(),
            "it has both a certificate-authority and insecure-skip-tls-verify; remove the latter"
        );
        let name =
            given(self.tls_server_name).map(|name| ServerName::try_from(name.trim().to_owned())).transpose();
        let name =
            name.map_err(|_| anyhow!("tls-server-name is no host name or address; give one without a port"))?;
        let needs_tls = has_user || skips_verification || authority.is_some();
        let url = server_url(&self.server, if needs_tls { "https" } else { "http" })?;
        let proxy = given(self.proxy_url).map(|url| with_scheme(&url, "http"));
        let extension = self.extensions.into_iter().flatten().find(|it| it["name"] == EXEC_EXTENSION);
        let exec_config = extension.map(|entry| entry["extension"].clone());
        Ok(Server { url, authority, name, skips_verification, proxy, exec_config })
    }
}

fn server_url(written: &str, default_scheme: &str) -> Result<String> {
    let url = with_scheme(written, default_scheme);
    let is_http = url.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    ensure!(
        is_http && !url.contains(['@', '?', '#']),
        "the server is not a plain URL; write it like https://k8s.example.com:6443"
    );
    Ok(url)
}

/// With its scheme in lower case, and no slash at its end.
fn with_scheme(written: &str, default_scheme: &str) -> String {
    let url = written.trim().trim_end_matches('/');
    let (scheme, rest) = url.split_once("://").unwrap_or((default_scheme, url));
    format!("{}://{rest}", scheme.to_ascii_lowercase())
}

impl UserEntry {
    fn identity(self, dir: &Path) -> Result<Identity> {
        let chain =
            content("client-certificate", self.client_certificate_data, self.client_certificate, dir)?;
        let key = content("client-key", self.client_key_data, self.client_key, dir)?;
        ensure!(chain.is_some() == key.is_some(), "client-certificate and client-key go together; give both");
        let written = match self.token {
            Some(Value::String(token)) => given(Some(token)),
            Some(_) => bail!("the token is not a string; put it in quotes"),
            None => None,
        };
        // As in client-go, a readable token file wins over the written token, since the file is what gets renewed.
        let token = match content("tokenFile", None, self.token_file, dir) {
            Ok(Some(bytes)) => Some(decoded(&bytes).context("tokenFile")?.into_owned()),
            Err(error) if written.is_none() => return Err(error),
            Ok(None) | Err(_) => written,
        };
        Ok(Identity { token: token.as_deref().map(checked_token).transpose()?, certificate: chain.zip(key) })
    }
}

pub fn checked_token(token: &str) -> Result<String> {
    let token = token.trim();
    let is_one_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_one_word, "the token is empty, or is not one word of ASCII; store only the token");
    Ok(token.to_owned())
}

fn named<'a>(document: &'a Value, kind: &str) -> impl Iterator<Item = (&'a str, &'a Value)> + use<'a> {
    let entries = document[format!("{kind}s")].as_array().into_iter().flatten();
    entries.filter_map(|entry| Some((entry["name"].as_str()?, entry)))
}

fn names<'a>(document: &'a Value, kind: &str) -> Vec<&'a str> {
    named(document, kind).map(|(name, _)| name).collect()
}

fn entry<T: DeserializeOwned>(document: &Value, kind: &str, name: &str) -> Result<T> {
    let shown = clipped(name);
    let found: Vec<_> = named(document, kind).filter(|(other, _)| *other == name).collect();
    match found[..] {
        [(_, entry)] if entry[kind].is_object() => serde_path_to_error::deserialize(&entry[kind])
            .map_err(|cause| anyhow!("the {kind} {shown:?}: {}; correct that", clipped(&cause.to_string()))),
        // A user with nothing but a name is anonymous.
        [(_, entry)] if kind == "user" && has_only_a_name(entry) => Ok(T::deserialize(json!({}))?),
        [_] => bail!("the {kind} {shown:?} has no fields under `{kind}:`; check the indentation"),
        [] => bail!("it has no {kind} {shown:?}; add it, or name one of [{}]", listed(names(document, kind))),
        _ => bail!("it has the {kind} {shown:?} twice; remove one"),
    }
}

fn has_only_a_name(entry: &Value) -> bool {
    let mut fields = entry.as_object().into_iter().flatten();
    fields.all(|(key, value)| key == "name" || value.is_null())
}

/// Fails if an `unsupported` field is set, since ignoring it would connect as someone else.
fn refuse(fields: &BTreeMap<String, Value>, unsupported: &[&str], advice: &str) -> Result<()> {
    let unset = [Value::Null, json!(""), json!([]), json!({})];
    let is_set = |name: &&&str| fields.get(**name).is_some_and(|value| !unset.contains(value));
    unsupported.iter().find(is_set).map_or(Ok(()), |name| bail!("{name} is not supported; {advice}"))
}

fn content(field: &str, data: Option<String>, file: Option<String>, dir: &Path) -> Result<Option<Vec<u8>>> {
    match (given(data), given(file).map(|file| dir.join(file))) {
        (Some(data), _) => STANDARD
            .decode(data.split_whitespace().collect::<String>())
            .map(Some)
            .map_err(|_| anyhow!("{field}-data is not base64; encode the PEM file with `base64 -w0`")),
        (None, Some(file)) => {
            read_file(&file).map(Some).with_context(|| format!("{field} {}", file.display()))
        }
        (None, None) => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled_values;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn no_error_shows_the_token_and_none_goes_out_in_the_clear(config in mangled_values("{current-context: x,
            contexts: [{name: x, context: {cluster: c, user: u}}],
            clusters: [{name: c, cluster: {server: 'https://k:6443', certificate-authority-data: YQ==}}],
            users: [{name: u, user: {token: hunter2, client-key-data: YQ==, client-certificate-data: YQ==}}]}"),
            scheme in "https?",
        ) {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, config.to_string().replace("https", &scheme))?;
            match Kubeconfig::read(file.path()) {
                Ok(config) => prop_assert!(config.identity.token.is_none() || config.server.url.starts_with("https://")),
                Err(error) => assert!(!format!("{error:#}").contains("hunter2")),
            }
        }
    }
}
