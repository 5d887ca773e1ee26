//! TLS 1.3 between raw Ed25519 keys (RFC 7250), with no resumption and no early data.
//!
//! The handshake proves only that each side holds its key. Who the client is follows from that key
//! and the grants; what the server is follows from the evidence that it sends next.

mod stream;

use std::io::{BufRead, Write};
use std::sync::Arc;

use minicbor::Encode;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs as backend};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName, Error,
    ServerConfig, ServerConnection, SignatureScheme, client, server,
};

pub use self::stream::MessageStream;
use crate::crypto::{PublicKey, Secret};
use crate::encoding::{Deframer, frame_in_pieces};
use crate::evidence::Binding;

const ALPN: &[u8] = b"donjon/1";
/// The DER of a SubjectPublicKeyInfo for Ed25519 (RFC 8410), up to the key.
const ED25519_SPKI: [u8; 12] = *b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// Makes the enclave's side of sessions.
pub struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn new(key: &Secret) -> Result<Self, Error> {
        let provider = Arc::new(backend::default_provider());
        let key = server::AlwaysResolvesServerRawPublicKeys::new(raw_key(key)?);
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(AnyKey(provider)))
            .with_cert_resolver(Arc::new(key));
        config.alpn_protocols = vec![ALPN.into()];
        config.send_tls13_tickets = 0;
        config.session_storage = Arc::new(server::NoServerSessionStorage {});
        Ok(Self(Arc::new(config)))
    }

    pub fn accept(&self) -> Result<Tls, Error> {
        ServerConnection::new(self.0.clone()).map(Tls::new)
    }
}

/// One end of a session: bytes in, bytes out.
pub struct Tls(Connection);

impl Tls {
    fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = connection.into();
        connection.set_buffer_limit(None);
        Self(connection)
    }

    pub fn client(key: &Secret) -> Result<Self, Error> {
        let provider = Arc::new(backend::default_provider());
        let key = client::AlwaysResolvesClientRawPublicKeys::new(raw_key(key)?);
        let mut config = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyKey(provider)))
            .with_client_cert_resolver(Arc::new(key));
        config.alpn_protocols = vec![ALPN.into()];
        config.resumption = client::Resumption::disabled();
        // An address, unlike a name, is not sent.
        let nobody = ServerName::from(std::net::IpAddr::from([0; 4]));
        ClientConnection::new(Arc::new(config), nobody).map(Self::new)
    }

    /// Takes bytes from the peer, and passes what they decrypt to into `inbox`.
    pub fn absorb(&mut self, received: &[u8], inbox: &mut Deframer) -> Result<(), Error> {
        self.open_bytes(received, |plain| inbox.push(plain))
    }

    pub fn open_bytes(
        &mut self,
        mut received: &[u8],
        mut sink: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        while !received.is_empty() {
            if !matches!(self.0.read_tls(&mut received), Ok(1..)) {
                return Err(Error::General("data after the end of the session".into()));
            }
            self.0.process_new_packets()?;
            let mut reader = self.0.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let length = plain.len();
                sink(plain);
                reader.consume(length);
            }
        }
        Ok(())
    }

    pub fn seal(&mut self, message: &impl Encode<()>, outbox: &mut Vec<u8>) {
        let Ok(()) = frame_in_pieces(message, |piece| {
            self.seal_bytes(piece, outbox);
            Ok::<_, std::convert::Infallible>(())
        });
    }

    pub fn seal_bytes(&mut self, plain: &[u8], outbox: &mut Vec<u8>) {
        self.0.writer().write_all(plain).expect("the buffer has no limit");
        self.drain(outbox);
    }

    /// Appends whatever is waiting to be sent.
    pub fn drain(&mut self, outbox: &mut Vec<u8>) {
        while self.0.wants_write() {
            self.0.write_tls(outbox).expect("a vector takes any write");
        }
    }

    /// The peer's key and this connection's exporter value, once the handshake is over.
    pub fn established(&self) -> Option<(PublicKey, Binding)> {
        if self.0.is_handshaking() {
            return None;
        }
        let key = self.0.peer_certificates()?.first()?.strip_prefix(&ED25519_SPKI)?;
        let binding = self.0.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
        Some((PublicKey(key.try_into().ok()?), Binding(binding.ok()?)))
    }
}

fn raw_key(key: &Secret) -> Result<Arc<CertifiedKey>, Error> {
    let pkcs8 = key.key_pair().to_pkcs8v1().expect("an Ed25519 key has a PKCS#8 form");
    let signer = backend::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(pkcs8.as_ref()))?;
    let spki = [&ED25519_SPKI[..], &key.public_key().0].concat();
    Ok(Arc::new(CertifiedKey::new(vec![spki.into()], signer)))
}

/// Accepts any key whose holder signs the handshake.
#[derive(Debug)]
struct AnyKey(Arc<CryptoProvider>);

macro_rules! checks_handshake_signature {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &self.0.signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    checks_handshake_signature!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    checks_handshake_signature!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
