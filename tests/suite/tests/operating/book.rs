//! The example `guestbook`, in the enclave `book`.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::time::Duration;

use donjon_tests::{Machine, Outcome, Platform, eventually, free_port, platform, release};
use serde_json::Value;

pub struct Guestbook {
    machine: Machine,
    pub port: u16,
    /// The tarballs of 1.0.0 and 2.0.0.
    pub first: String,
    pub second: String,
}

impl Deref for Guestbook {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Guestbook {
    /// It runs 1.0.0, and Ada has signed.
    pub fn open(options: &str) -> Self {
        let (first, second) = (release("guestbook"), release("guestbook-v2"));
        let book = Self { machine: Machine::default(), port: free_port(), first, second };
        let port = book.port;
        book.line(&format!("start beam --name book --allow-listen {port} {options}")).ok();
        book.deploy(&["--env", &format!("PORT={port}"), "--env", "TITLE=Guests", &book.first]).ok();
        assert_eq!(book.sign("Ada"), "Guests 1.0.0: Ada");
        book
    }

    pub fn deploy(&self, arguments: &[&str]) -> Outcome {
        self.donjon(&[&["deploy", "book"], arguments].concat())
    }

    pub fn exec(&self, words: &[&str]) -> Outcome {
        self.donjon(&[&["exec", "book", "--"], words].concat())
    }

    pub fn sh(&self, line: &str) -> Outcome {
        self.exec(&["sh", "-c", line])
    }

    pub fn status(&self) -> Value {
        self.line("status book --json").json()
    }

    pub fn log(&self) -> String {
        self.line("logs book").ok()
    }

    #[track_caller]
    pub fn page(&self) -> String {
        eventually("the release answers", || ask(self.port, "GET / HTTP/1.0\r\n\r\n").ok())
    }

    #[track_caller]
    pub fn sign(&self, name: &str) -> String {
        let request = format!("POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{name}", name.len());
        ask(self.port, &request).unwrap()
    }
}

/// The body of the answer, on a connection of its own.
pub fn ask(port: u16, request: &str) -> io::Result<String> {
    let (mut socket, mut answer) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    // A deploy holds visitors, and takes minutes in an emulated VM.
    let seconds = if platform() == Platform::Vm { 600 } else { 120 };
    socket.set_read_timeout(Some(Duration::from_secs(seconds)))?;
    socket.write_all(request.as_bytes())?;
    socket.read_to_string(&mut answer)?;
    Ok(answer.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?.1.trim().into())
}

/// The variable that has a node run this after its boot script. The spaces must be left out.
pub fn after_boot(expressions: &str) -> String {
    format!("ERL_FLAGS=-eval {expressions}")
}
