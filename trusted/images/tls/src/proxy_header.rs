//! The PROXY protocol's version 2 header, which tells a back end who is calling, and how.

use std::net::{IpAddr, SocketAddr};

use rustls::{Connection, HandshakeKind, ProtocolVersion};
use x509_cert::Certificate;
use x509_cert::der::Decode;

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const VERSION_2_PROXY: u8 = 0x21;
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;

const ALPN: u8 = 0x01;
const AUTHORITY: u8 = 0x02;
const SSL: u8 = 0x20;
const SSL_VERSION: u8 = 0x21;
const SSL_COMMON_NAME: u8 = 0x22;
const SSL_CIPHER: u8 = 0x23;

const CLIENT_SSL: u8 = 0x01;
const CLIENT_CERTIFICATE_IN_CONNECTION: u8 = 0x02;
const CLIENT_CERTIFICATE_IN_SESSION: u8 = 0x04;

/// X.509 allows 64 characters.
const MAX_COMMON_NAME: usize = 256;

pub fn encode(source: SocketAddr, destination: SocketAddr, tls: &Connection) -> Vec<u8> {
    let (family, mut body) = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (TCP_OVER_IPV4, [from.octets(), to.octets()].concat())
        }
        (from, to) => (TCP_OVER_IPV6, [as_ipv6(from), as_ipv6(to)].concat()),
    };
    body.extend([source.port(), destination.port()].map(u16::to_be_bytes).as_flattened());
    field(&mut body, ALPN, tls.alpn_protocol());
    if let Connection::Server(server) = tls {
        field(&mut body, AUTHORITY, server.server_name());
    }
    field(&mut body, SSL, Some(session(tls)));

    let mut header = [SIGNATURE, &[VERSION_2_PROXY]].concat();
    field(&mut header, family, Some(body));
    header
}

fn as_ipv6(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// No value comes near 64K: TLS bounds the protocol and the server's name.
fn field(out: &mut Vec<u8>, kind: u8, value: Option<impl AsRef<[u8]>>) {
    if let Some(value) = value.as_ref().map(AsRef::as_ref) {
        out.push(kind);
        out.extend((value.len() as u16).to_be_bytes());
        out.extend(value);
    }
}

fn session(tls: &Connection) -> Vec<u8> {
    let client = tls.peer_certificates().and_then(<[_]>::first);
    let flags = match (client, tls.handshake_kind()) {
        (None, _) => 0,
        (_, Some(HandshakeKind::Resumed)) => CLIENT_CERTIFICATE_IN_SESSION,
        _ => CLIENT_CERTIFICATE_IN_SESSION | CLIENT_CERTIFICATE_IN_CONNECTION,
    };
    let mut value = vec![CLIENT_SSL | flags];
    // Zero says that a certificate was verified. A certificate that fails verification ends the
    // handshake.
    value.extend(u32::from(client.is_none()).to_be_bytes());
    let is_tls12 = tls.protocol_version() == Some(ProtocolVersion::TLSv1_2);
    field(&mut value, SSL_VERSION, Some(if is_tls12 { "TLSv1.2" } else { "TLSv1.3" }));
    field(&mut value, SSL_COMMON_NAME, client.and_then(|it| common_name(it)));
    let cipher = tls.negotiated_cipher_suite().and_then(|it| it.suite().as_str());
    field(&mut value, SSL_CIPHER, cipher.map(|name| name.replace("TLS13_", "TLS_")));
    value
}

/// A name with a control character could pass for a shorter one, and is left out.
fn common_name(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?;
    let name = certificate.tbs_certificate().subject().common_name().ok()??.value().into_owned();
    Some(name).filter(|it| it.len() <= MAX_COMMON_NAME && !it.contains(char::is_control))
}
