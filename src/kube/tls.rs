//! What the client of the API server and the webhooks' server share.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::base::files::{advice, read_at_most};

pub const MAX_FILE_BYTES: u64 = 4 << 20;

pub fn cryptography() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

pub fn certificates(field: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    // A block that cannot be read is skipped, as it is in Go.
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
    ensure!(!all.is_empty(), "{field} holds no certificate in PEM; check it");
    Ok(all)
}

/// Reads a file that holds credentials.
pub fn read_file(file: &Path) -> Result<Vec<u8>> {
    // A pipe would block, and could not be read again.
    ensure!(!file.exists() || file.is_file(), "it is not a regular file; name one");
    File::open(file).and_then(|file| read_at_most(file, MAX_FILE_BYTES)).map_err(|cause| {
        anyhow!("{cause}; {}", advice(&cause, "check the path, and that the daemon's user may read it"))
    })
}
