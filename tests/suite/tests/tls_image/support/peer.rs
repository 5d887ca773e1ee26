//! rustls as a client and as a server, for what no command-line tool can be made to do.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use super::Front;
use super::backend::PATIENCE;

pub type Client = StreamOwned<ClientConnection, TcpStream>;

pub fn dial(port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE)).map(|()| socket)
}

pub fn connect(settings: ClientConfig, port: u16) -> io::Result<Client> {
    let name = "example.org".try_into().unwrap();
    let (mut tls, mut socket) =
        (ClientConnection::new(settings.into(), name).unwrap(), dial(port)?);
    tls.complete_io(&mut socket)?;
    Ok(StreamOwned::new(tls, socket))
}

/// For a connection to an echo.
pub fn ping(stream: &mut (impl Read + Write)) -> io::Result<()> {
    let mut answer = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut answer))?;
    assert_eq!(&answer, b"ping");
    Ok(())
}

/// All that comes, and how it ends if not cleanly.
pub fn rest(mut stream: impl Read) -> (String, Option<io::ErrorKind>) {
    let mut bytes = Vec::new();
    let error = stream.read_to_end(&mut bytes).err().map(|error| error.kind());
    assert_ne!(error, Some(io::ErrorKind::WouldBlock), "the connection never ended");
    (String::from_utf8_lossy(&bytes).into(), error)
}

impl Front {
    pub fn certificates(&self, name: &str) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_file_iter(self.path(name)).unwrap().map(Result::unwrap).collect()
    }

    pub fn client_settings(&self) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.certificates("root.pem"));
        ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }

    pub fn connect(&self) -> Client {
        connect(self.client_settings(), self.port).unwrap()
    }

    /// With an outside key.
    pub fn server_settings(&self, stem: &str, protocol: &[u8]) -> Arc<ServerConfig> {
        let key = PrivateKeyDer::from_pem_file(self.path(&format!("{stem}.key"))).unwrap();
        let mut settings = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(self.certificates(&format!("{stem}.pem")), key)
            .unwrap();
        settings.alpn_protocols = vec![protocol.into()];
        settings.into()
    }
}
