//! Stock rustls over loopback TCP: a thread that takes each message whole, and answers its length.

use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

pub struct TlsPeer(StreamOwned<ClientConnection, TcpStream>);

impl TlsPeer {
    pub fn start() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let server = ServerConfig::builder_with_provider(provider.clone());
        let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let server = server.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let client =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (far, _) = listener.accept().unwrap();
        near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
        let server = StreamOwned::new(ServerConnection::new(server.into()).unwrap(), far);
        std::thread::spawn(move || serve(server));
        let client = ClientConnection::new(client.into(), "localhost".try_into().unwrap());
        Self(StreamOwned::new(client.unwrap(), near))
    }

    pub fn send(&mut self, message: &[u8]) -> usize {
        let length = message.len().to_ne_bytes();
        // In one record, so that a small message costs one system call.
        let taken = self.0.write_vectored(&[&length[..], message].map(IoSlice::new)).unwrap();
        self.0.write_all(&message[taken - length.len()..]).and(self.0.flush()).unwrap();
        read_length(&mut self.0).unwrap()
    }
}

/// Ends when the client hangs up.
fn serve(mut stream: impl Read + Write) -> io::Result<()> {
    loop {
        let mut message = vec![0; read_length(&mut stream)?];
        stream.read_exact(&mut message)?;
        let length = std::hint::black_box(message).len();
        stream.write_all(&length.to_ne_bytes()).and(stream.flush())?;
    }
}

fn read_length(stream: &mut impl Read) -> io::Result<usize> {
    let mut length = [0; 8];
    stream.read_exact(&mut length).map(|()| usize::from_ne_bytes(length))
}
