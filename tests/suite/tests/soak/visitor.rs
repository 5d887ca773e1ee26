//! Browsers, as a tls enclave sees them.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use donjon_tests::Random;
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::Result;
use crate::deployables::PAGE;
use crate::subject::{Subject, count};

pub type Stream = StreamOwned<ClientConnection, TcpStream>;

pub struct Visitor<'a> {
    subject: &'a Subject<'a>,
    /// TLS 1.3 and 1.2, each with and without resumption.
    browsers: Vec<Arc<ClientConfig>>,
}

impl<'a> Visitor<'a> {
    pub fn new(subject: &'a Subject) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(subject.deployables.site.cert.der().clone()).unwrap();
        let browsers = [&TLS13, &TLS12].into_iter().flat_map(|version| {
            let resuming = ClientConfig::builder_with_provider(default_provider().into())
                .with_protocol_versions(&[version])
                .unwrap()
                .with_root_certificates(roots.clone())
                .with_no_client_auth();
            let mut forgetful = resuming.clone();
            forgetful.resumption = Resumption::disabled();
            [resuming.into(), forgetful.into()]
        });
        Self { subject, browsers: browsers.collect() }
    }

    pub fn connect(&self, random: &mut Random) -> Result<Stream> {
        let socket = TcpStream::connect(("127.0.0.1", self.subject.site_port))?;
        socket.set_nodelay(true)?;
        let browser = random.pick(&self.browsers).clone();
        count(&self.subject.tally.sessions);
        Ok(StreamOwned::new(ClientConnection::new(browser, "localhost".try_into()?)?, socket))
    }

    pub fn browse(&self, stream: &mut Stream) -> Result {
        assert!(get(stream, "page")?.as_bytes() == [b'x'; PAGE], "a wrong page");
        count(&self.subject.tally.uses);
        Ok(())
    }

    /// Resets the connection within its first message, after that, or during an answer.
    pub fn vanish(&self, random: &mut Random) -> Result {
        let mut stream = self.connect(random)?;
        if random.below(2) == 0 {
            let mut hello = Vec::new();
            stream.conn.write_tls(&mut hello)?;
            stream.sock.write_all(&hello[..hello.len() / (1 + random.below(2))])?;
        } else {
            ask(&mut stream, "page")?;
            stream.read_exact(&mut [0; 100])?;
        }
        Ok(rustix::net::sockopt::set_socket_linger(&stream.sock, Some(Duration::ZERO))?)
    }
}

fn ask(stream: &mut Stream, path: &str) -> io::Result<()> {
    stream.write_all(format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
}

pub fn get(stream: &mut Stream, path: &str) -> Result<String> {
    ask(stream, path)?;
    let mut head = String::new();
    while stream.read_line(&mut head)? > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.ok_or("the answer ends early")?.parse()?];
    stream.read_exact(&mut body)?;
    Ok(String::from_utf8(body)?)
}
