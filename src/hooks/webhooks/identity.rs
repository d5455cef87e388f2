//! The server's certificate and key, and the authorities on both sides.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::client::verify_server_name;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use ureq::http::Uri;

use super::Config;
use crate::kube::tls::{certificates, cryptography, read_file};

/// These make 64 characters of base64.
const BYTES_PER_PEM_LINE: usize = 48;

/// The contents of the PEM files, as they were read.
#[derive(PartialEq)]
pub struct Files {
    chain: Vec<u8>,
    key: Vec<u8>,
    authority: Vec<u8>,
    client_authority: Option<Vec<u8>>,
}

pub struct Identity {
    pub tls: Arc<ServerConfig>,
    /// The authorities that the API server is to trust, as PEM in base64.
    pub ca_bundle: String,
}

impl Files {
    pub fn read(config: &Config) -> Result<Self> {
        let read = |flag, file: &Path| read_file(file).with_context(|| format!("{flag}={}", file.display()));
        Ok(Self {
            chain: read("--webhook-cert-file", &config.cert_file)?,
            key: read("--webhook-key-file", &config.key_file)?,
            authority: read("--webhook-ca-file", &config.ca_file)?,
            client_authority: config
                .client_ca_file
                .as_ref()
                .map(|it| read("--webhook-client-ca-file", it))
                .transpose()?,
        })
    }

    pub fn load(&self, config: &Config) -> Result<Identity> {
        let chain = certificates("--webhook-cert-file", &self.chain)?;
        let key = PrivateKeyDer::from_pem_slice(&self.key).map_err(|_| {
            anyhow!("--webhook-key-file holds no private key in PEM, or an encrypted one; check it")
        })?;
        check_name(&chain[0], &config.url)
            .map_err(|cause| anyhow!("--webhook-cert-file does not suit {}: {cause}; make one with that host in its subjectAltName, or change --webhook-url", config.url))?;
        let provider = Arc::new(cryptography());
        let verifier = match &self.client_authority {
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates("--webhook-client-ca-file", pem)?);
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build();
                verifier
                    .map_err(|cause| anyhow!("--webhook-client-ca-file cannot be used: {cause}; check it"))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = tls.with_client_cert_verifier(verifier).with_single_cert(chain, key);
        let tls = tls.map_err(|cause| {
            anyhow!("--webhook-cert-file cannot be used: {cause}; give it with its own key")
        })?;
        // The bundle is rebuilt from the certificates alone, since the file may hold a key too, and many users can
        // read the bundle.
        let bundle = String::from_iter(certificates("--webhook-ca-file", &self.authority)?.iter().map(pem));
        Ok(Identity { tls: tls.into(), ca_bundle: STANDARD.encode(bundle) })
    }
}

fn check_name(certificate: &CertificateDer, url: &str) -> Result<()> {
    let url: Uri = url.parse()?;
    let name = ServerName::try_from(url.host().unwrap_or_default().trim_matches(['[', ']']))?;
    Ok(verify_server_name(&ParsedCertificate::try_from(certificate)?, &name)?)
}

fn pem(certificate: &CertificateDer) -> String {
    let lines =
        String::from_iter(certificate.chunks(BYTES_PER_PEM_LINE).map(|bytes| STANDARD.encode(bytes) + "\n"));
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
