//! Asks a site, over its own port, for proof that its key is in an enclave.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use donjon_protocol::encoding::read_frame;
use donjon_protocol::evidence::Binding;
use donjon_protocol::sites::{
    MAX_PROOF, PROOF_EXPORTER_LABEL, PROOF_PROTOCOL, SiteKey, SiteProof, proof_binding,
};
use donjon_protocol::text::Escaped;
use donjon_session::document::SavedEvidence;
use donjon_session::{Address, Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned};

const PATIENCE: Duration = Duration::from_secs(60);

/// What a site has shown. None of it is to be believed until `evidence` has been verified.
pub struct SiteEvidence {
    /// Its binding is computed here, from this connection and from `keys`.
    pub evidence: SavedEvidence,
    /// The key that signed this handshake.
    pub key: SiteKey,
    /// All of the site's keys.
    pub keys: Vec<SiteKey>,
    /// Why this machine would not accept the site's certificate, if it would not.
    pub certificate_problem: Option<String>,
}

pub fn visit(url: &str) -> Result<SiteEvidence> {
    let (name, address) = locate(url).ok_or_else(|| {
        Error::Input(format!("`{}` is not a URL such as https://example.org", Escaped(url)))
    })?;
    let socket = Address::Remote(address).dial()?;
    socket.set_read_timeout(Some(PATIENCE)).map_err(|error| Error::Lost(error.to_string()))?;
    converse(name, socket).map_err(|error| {
        let (url, error) = (Escaped(url), error.to_string());
        Error::Untrusted(format!("{url} gives no proof of an enclave: {}", Escaped(&error)))
    })
}

fn locate(url: &str) -> Option<(ServerName<'static>, String)> {
    let url: http::Uri = url.parse().ok()?;
    url.scheme().filter(|it| **it == http::uri::Scheme::HTTPS)?;
    let (host, authority) = (url.host()?, url.authority()?.as_str());
    let port = if authority.ends_with(host) { 443 } else { url.port_u16()? };
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).ok()?;
    Some((name, format!("{host}:{port}")))
}

fn converse(
    name: ServerName<'static>,
    socket: TcpStream,
) -> std::result::Result<SiteEvidence, Box<dyn std::error::Error>> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut settings = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(HoldsItsKey(provider.clone())))
        .with_no_client_auth();
    settings.alpn_protocols = vec![PROOF_PROTOCOL.into()];
    let mut tls = StreamOwned::new(ClientConnection::new(settings.into(), name.clone())?, socket);
    tls.conn.complete_io(&mut tls.sock)?;
    if tls.conn.alpn_protocol() != Some(PROOF_PROTOCOL) {
        return Err("it is an ordinary TLS server".into());
    }
    let SiteProof { attestation, keys } = read_frame(&mut tls, MAX_PROOF)?;
    let exporter = tls.conn.export_keying_material([0; 32], PROOF_EXPORTER_LABEL, None)?;
    let binding = proof_binding(&Binding(exporter), &keys);

    let chain = tls.conn.peer_certificates().and_then(<[_]>::split_first);
    let (leaf, issuers) = chain.ok_or("it has no certificate")?;
    let public = ParsedCertificate::try_from(leaf)?.subject_public_key_info();
    let key = keys.iter().find(|key| key.public[..] == public[..]).cloned();
    let key = key.ok_or("the proof is for another key than its certificate's")?;
    let judged = rustls_platform_verifier::Verifier::new(provider)
        .and_then(|it| it.verify_server_cert(leaf, issuers, &name, &[], UnixTime::now()));
    let certificate_problem = judged.err().map(|it| Escaped(&it.to_string()).to_string());
    let evidence = SavedEvidence { attestation, binding, collateral: None };
    Ok(SiteEvidence { evidence, key, keys, certificate_problem })
}

/// Checks only that the certificate's key signs the handshake. The chain is judged afterwards,
/// and reported: nothing is sent on this connection.
#[derive(Debug)]
struct HoldsItsKey(Arc<CryptoProvider>);

impl ServerCertVerifier for HoldsItsKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.0.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
