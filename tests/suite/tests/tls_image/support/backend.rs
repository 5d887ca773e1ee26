//! Back ends whose every byte a test can see.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

/// Only ends a test that has failed.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Backend {
    listener: TcpListener,
    pub port: u16,
}

impl Backend {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let timeout = rustix::net::sockopt::Timeout::Recv;
        rustix::net::sockopt::set_socket_timeout(&listener, timeout, Some(PATIENCE)).unwrap();
        Self { port: listener.local_addr().unwrap().port(), listener }
    }

    pub fn accept(&self) -> TcpStream {
        self.listener.accept().unwrap().0
    }

    /// Gives each connection a thread, for as long as the tests run.
    pub fn serve(self, each: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> u16 {
        std::thread::spawn(move || {
            for socket in self.listener.incoming().flatten() {
                let each = each.clone();
                std::thread::spawn(move || each(socket));
            }
        });
        self.port
    }
}

pub fn echo() -> u16 {
    Backend::new().serve(|socket| {
        io::copy(&mut &socket, &mut &socket)?;
        socket.shutdown(Shutdown::Write)
    })
}

/// Answers one HTTP request on each connection.
pub fn page(body: &'static str) -> u16 {
    Backend::new().serve(move |socket| answer(socket, body))
}

pub fn answer(mut stream: impl Read + Write, body: &str) -> io::Result<()> {
    let mut lines = BufReader::new(&mut stream).lines();
    while !lines.next().ok_or(io::ErrorKind::UnexpectedEof)??.is_empty() {}
    let length = body.len();
    stream
        .write_all(format!("HTTP/1.0 200 OK\r\nContent-Length: {length}\r\n\r\n{body}").as_bytes())
}

pub fn reset(socket: TcpStream) {
    rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
}
