//! What clients need to reach the built-in API server: its address, its certificate and the token.
//!
//! They are kept in a file beside the store, so that running drivers outlast a restart of the daemon and a restore.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node::Origin;
use crate::base::files::{write_durably, write_privately};
use crate::kube::tls::{certificates, cryptography};
use crate::kube::{new_uid, now};

/// It has no `Debug`, since it holds secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub origin: Origin,
    pub address: SocketAddr,
    pub token: String,
    /// These two are in PEM. The certificate is signed by its own key, and does not expire.
    pub certificate: String,
    key: String,
}

impl Identity {
    /// Returns `None` if there is none yet, or the file is damaged.
    pub fn read(file: &Path) -> Option<Self> {
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(file)?)?) };
        let identity = read().ok();
        if identity.is_none() && file.exists() {
            log::warn!(
                "{} cannot be read, and is made anew; restart the drivers that use the API",
                file.display()
            );
        }
        identity
    }

    /// Keeps all that it can of the `earlier` identity.
    pub fn at(address: SocketAddr, earlier: Option<Self>) -> Result<Self> {
        if let Some(earlier) = earlier.as_ref().filter(|earlier| earlier.address.ip() == address.ip()) {
            return Ok(Self { address, ..earlier.clone() });
        }
        let (certificate, key) =
            new_certificate(address.ip()).context("cannot make the API's certificate")?;
        let new_origin = || Origin { uid: new_uid(), time: now().0.to_string() };
        let origin = earlier.map_or_else(new_origin, |earlier| earlier.origin);
        Ok(Self { origin, address, token: new_token(), certificate, key })
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        write_durably(file, &json!(self).to_string())
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn write_kubeconfig(&self, file: &Path) -> io::Result<()> {
        let cluster =
            json!({ "server": self.url(), "certificate-authority-data": STANDARD.encode(&self.certificate) });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "nodeplug",
            "contexts": [{ "name": "nodeplug", "context": { "cluster": "nodeplug", "user": "nodeplug" } }],
            "clusters": [{ "name": "nodeplug", "cluster": cluster }],
            "users": [{ "name": "nodeplug", "user": { "token": self.token } }],
        });
        write_privately(file, &format!("{config:#}\n"))
    }

    pub fn tls(&self) -> Result<Arc<ServerConfig>> {
        let chain = certificates("the API's certificate", self.certificate.as_bytes())?;
        let key =
            PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok().context("the API's key is damaged")?;
        let builder = ServerConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()?;
        Ok(builder.with_no_client_auth().with_single_cert(chain, key)?.into())
    }
}

pub fn new_token() -> String {
    // Each UID has 122 random bits from the kernel.
    (new_uid() + &new_uid()).replace('-', "")
}

fn new_certificate(address: IpAddr) -> Result<(String, String)> {
    let key = KeyPair::generate()?;
    let mut parameters = CertificateParams::new([address.to_string(), "localhost".to_owned()])?;
    parameters.distinguished_name.push(DnType::CommonName, "nodeplug");
    Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
}
