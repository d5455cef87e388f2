//! The flags for the hooks that the API server calls. The comments on them are the help text.

use std::path::PathBuf;

use clap::{ArgAction, Args, value_parser};
use ureq::http::Uri;

use super::serve::AddressOrOff;
use super::values::{absolute_path, boolean, listen_address};
use crate::base::error::Invalid;
use crate::hooks::WebhookConfig;

const FILE: &str = "FILE";

#[derive(Args)]
pub struct Webhooks {
    /// Where to serve admission and conversion hooks over HTTPS, such as :9680; it needs --kubeconfig
    #[arg(long, value_name = "ADDRESS", default_value = "off", value_parser = listen_address)]
    webhook_address: AddressOrOff,
    /// The URL at which the API server reaches --webhook-address; the default is https:// and the address, with the node's name for a missing host
    #[arg(long, value_name = "URL", value_parser = url)]
    webhook_url: Option<String>,
    /// The webhooks' certificate and its chain, in PEM
    #[arg(long, value_name = FILE, default_value = "/etc/nodeplug/webhook/tls.crt", value_parser = absolute_path())]
    webhook_cert_file: PathBuf,
    /// The key of the webhooks' certificate, in PEM
    #[arg(long, value_name = FILE, default_value = "/etc/nodeplug/webhook/tls.key", value_parser = absolute_path())]
    webhook_key_file: PathBuf,
    /// The authority that the API server is told to trust for the webhooks; the default is their certificate itself
    #[arg(long, value_name = FILE, value_parser = absolute_path())]
    webhook_ca_file: Option<PathBuf>,
    /// Serve the webhooks only to clients with a certificate from this authority
    #[arg(long, value_name = FILE, value_parser = absolute_path())]
    webhook_client_ca_file: Option<PathBuf>,
    /// The most requests for which one hook runs at a time
    #[arg(long, value_name = "N", default_value = "16", value_parser = value_parser!(u16).range(1..=256))]
    webhook_max_runs: u16,
    /// Leave the admission webhooks registered when the daemon stops, so that their failurePolicy holds meanwhile
    #[arg(long, value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_parser = boolean())]
    webhook_stay_registered: bool,
}

impl Webhooks {
    pub fn config(&self, node: &str) -> Option<WebhookConfig> {
        let address = self.webhook_address?;
        let host = if address.ip().is_unspecified() {
            format!("{node}:{}", address.port())
        } else {
            address.to_string()
        };
        Some(WebhookConfig {
            address,
            url: self.webhook_url.clone().unwrap_or_else(|| format!("https://{host}")),
            cert_file: self.webhook_cert_file.clone(),
            key_file: self.webhook_key_file.clone(),
            ca_file: self.webhook_ca_file.as_ref().unwrap_or(&self.webhook_cert_file).clone(),
            client_ca_file: self.webhook_client_ca_file.clone(),
            max_runs: self.webhook_max_runs.into(),
            stay_registered: self.webhook_stay_registered,
        })
    }
}

fn url(text: &str) -> Result<String, Invalid> {
    let authority = text.parse::<Uri>().ok().and_then(|url| url.into_parts().authority);
    let bare = authority.map(|authority| format!("https://{authority}"));
    bare.filter(|url| url == text.trim_end_matches('/') && !url.contains('@')).ok_or_else(|| {
        Invalid(
            "write https://, a host and a port, and no path, such as https://gpu-1.example.com:9680".into(),
        )
    })
}
