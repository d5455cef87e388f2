//! Which server certificates the client accepts, and which certificate it presents. It accepts what kubectl accepts.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, RootCertStore,
    SignatureScheme,
};

use super::kubeconfig::{Identity, Server};
use super::tls::{certificates, cryptography};

#[derive(Debug)]
struct Verifier {
    skips_verification: bool,
    authorities: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

pub fn client_config(server: &Server, identity: &Identity) -> Result<ClientConfig> {
    let provider = cryptography();
    let authorities = authorities(server)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.iter().cloned());
    let verifier = Verifier {
        skips_verification: server.skips_verification,
        authorities,
        roots,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match &identity.certificate {
        Some((chain, key)) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(client_certificate(chain, key)?))),
        None => builder.with_no_client_auth(),
    })
}

fn authorities(server: &Server) -> Result<Vec<CertificateDer<'static>>> {
    let uses_tls = [&server.url].into_iter().chain(&server.proxy).any(|url| url.starts_with("https:"));
    match &server.authority {
        Some(pem) => certificates("certificate-authority", pem),
        None if server.skips_verification || !uses_tls => Ok(Vec::new()),
        None => {
            let found = rustls_native_certs::load_native_certs();
            let cause = found.errors.first().map_or("there are none".to_owned(), ToString::to_string);
            ensure!(
                !found.certs.is_empty(),
                "cannot read the system's certificate authorities: {cause}; install them, or set certificate-authority"
            );
            Ok(found.certs)
        }
    }
}

fn client_certificate(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain = certificates("client-certificate", chain)?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| anyhow!("client-key holds no private key in PEM, or an encrypted one; check it"))?;
    let key = cryptography().key_provider.load_private_key(key).map_err(|_| {
        anyhow!("client-key cannot be used; give RSA of 2048 to 8192 bits, Ed25519, or the curve P-256, P-384 or P-521")
    })?;
    let certified = CertifiedKey::new(chain, key);
    // Any other error is for the server to judge. `openssl x509 -req` makes version 1, which only rustls refuses.
    if certified.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        bail!("client-certificate cannot be used, since client-key is another's; give it its own key");
    }
    Ok(certified)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.skips_verification {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(certificate)?;
        let chain = verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        );
        match chain {
            Err(error) if is_about_its_issuer(&error) && self.authorities.contains(certificate) => {}
            chain => chain?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.skips_verification {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.skips_verification {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// An error about the issuer does not count against a certificate that is itself among the authorities. The
/// certificate's dates have been checked before such an error can arise.
fn is_about_its_issuer(error: &Error) -> bool {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}
