//! The load: HTTP/1.1 over TLS, with one cipher and one key exchange for every server.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, HandshakeKind, RootCertStore, StreamOwned};

use crate::rig::Rig;

const AT_ONCE: usize = 8;

type Stream = StreamOwned<ClientConnection, TcpStream>;

pub struct Client {
    settings: ClientConfig,
    resumes: bool,
}

impl Client {
    pub fn new(rig: &Rig, key: &str, resumes: bool) -> Self {
        let mut provider = default_provider();
        provider.cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        provider.kx_groups = vec![kx_group::X25519];
        let mut roots = RootCertStore::empty();
        let certificate = CertificateDer::from_pem_file(rig.machine.path(&format!("{key}.crt")));
        roots.add(certificate.unwrap()).unwrap();
        let settings = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { settings, resumes }
    }

    /// With a store of tickets of its own.
    fn visitor(&self) -> Arc<ClientConfig> {
        let mut settings = self.settings.clone();
        settings.resumption =
            if self.resumes { Resumption::default() } else { Resumption::disabled() };
        settings.into()
    }

    /// Each handshake is a connection with one request. A client's first handshake never resumes.
    pub fn visits(&self, port: u16, count: usize) {
        share(count, |count| {
            let visitor = self.visitor();
            for visit in 0..count {
                let mut stream = connect(&visitor, port);
                get(&mut stream, "small");
                let resumed = stream.conn.handshake_kind() == Some(HandshakeKind::Resumed);
                assert_eq!(resumed, self.resumes && visit > 0);
                close(stream);
            }
        });
    }

    pub fn requests(&self, port: u16, count: usize) {
        share(count, |count| self.converse(port, count, |stream| get(stream, "small")));
    }

    pub fn downloads(&self, port: u16, count: usize) {
        self.converse(port, count, |stream| get(stream, "bulk"));
    }

    /// The back end answers at once, and discards the body. The answer to a further request shows
    /// that it has read the whole body.
    pub fn uploads(&self, port: u16, count: usize, size: usize) {
        let body = vec![0; size];
        self.converse(port, count, |stream| {
            let head = format!("PUT /sink HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n");
            stream.write_all(head.as_bytes()).and_then(|()| stream.write_all(&body)).unwrap();
            read_answer(stream);
            get(stream, "small");
        });
    }

    pub fn idle(&self, port: u16, count: usize) -> Vec<Stream> {
        let visitor = self.visitor();
        let mut streams: Vec<_> = (0..count).map(|_| connect(&visitor, port)).collect();
        streams.iter_mut().for_each(|stream| get(stream, "small"));
        streams
    }

    fn converse(&self, port: u16, count: usize, exchange: impl Fn(&mut Stream)) {
        let mut stream = connect(&self.visitor(), port);
        (0..count).for_each(|_| exchange(&mut stream));
        close(stream);
    }
}

fn share(count: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for index in 0..AT_ONCE.min(count) {
            let work = &work;
            scope.spawn(move || work((count - index).div_ceil(AT_ONCE)));
        }
    });
}

fn connect(settings: &Arc<ClientConfig>, port: u16) -> Stream {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut tls = ClientConnection::new(settings.clone(), "localhost".try_into().unwrap()).unwrap();
    tls.complete_io(&mut socket).unwrap();
    StreamOwned::new(tls, socket)
}

/// Waits for the server's side, so that all its work falls into the measurement.
fn close(mut stream: Stream) {
    stream.conn.send_close_notify();
    stream.flush().unwrap();
    let _ = io::copy(&mut stream.sock, &mut io::sink());
}

fn get(stream: &mut Stream, file: &str) {
    stream.write_all(format!("GET /{file} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).unwrap();
    read_answer(stream);
}

fn read_answer(stream: &mut Stream) {
    let lines = (&mut *stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert!(head[0].starts_with("HTTP/1.1 200"), "{head:?}");
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
    let length = length.unwrap().parse().unwrap();
    assert_eq!(io::copy(&mut stream.take(length), &mut io::sink()).unwrap(), length);
}
