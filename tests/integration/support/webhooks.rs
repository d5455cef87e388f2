use std::net::TcpListener;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::{Run, command};

/// Makes `NAME.crt` and `NAME.key`, signed by themselves, for this IP address.
pub fn make_certificate(dir: &Path, name: &str, address: &str) {
    let script = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt \
         -subj /CN={name} -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
    );
    Run::of(command("sh", &["-ec", &script]).current_dir(dir)).succeeds();
}

/// Returns the URL, and the flags that serve it with a new certificate in `dir`.
pub fn webhook_flags(dir: &Path) -> (String, String) {
    make_certificate(dir, "tls", "127.0.0.1");
    let (address, dir) = (TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(), dir.display());
    let flags = format!(
        "--webhook-address={address}\n--webhook-cert-file={dir}/tls.crt\n--webhook-key-file={dir}/tls.key"
    );
    (format!("https://{address}"), flags)
}

/// How a hook with a plain name appears in paths and in the names of its configurations.
pub fn slug(hook: &str) -> String {
    format!("{hook}-{}", hex::encode(&Sha256::digest(hook)[..4]))
}
