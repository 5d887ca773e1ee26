//! The servers that are compared, and what they have used.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use donjon_tests::{built, children_of, eventually, free_port, signal};

use super::configuration::{KeySource, Site};
use crate::process::{in_own_session, memory};
use crate::rig::Rig;

const NGINX: &[&str] = &["/usr/sbin/nginx", "-c"];
const APACHE: &[&str] = &["/usr/sbin/apache2", "-DFOREGROUND", "-f"];

pub struct Server<'a> {
    pub port: u16,
    pub pid: u32,
    rig: &'a Rig,
    /// `None` for an enclave.
    child: Option<Child>,
}

impl<'a> Server<'a> {
    pub fn enclave(rig: &'a Rig, key: &str, backend: u16) -> Self {
        let port = free_port();
        let name = format!("tls-{port}");
        rig.launch("start", &["tls", "--name", &name]);
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key"), "--in", &name]).ok();
        let site = format!(
            "listen = '127.0.0.1:{port}'\n[[site]]\nnames = 'localhost'\nkey = '{key}'\n\
             certificate = '{key}.crt'\nbackend = '127.0.0.1:{backend}'"
        );
        rig.machine.donjon(&["deploy", &name, &rig.machine.file("site.toml", site)]).ok();
        Self { port, pid: rig.machine.pid(&name), rig, child: None }
    }

    pub fn nginx(rig: &'a Rig, tls: Option<(&str, KeySource)>) -> Self {
        Self::start(rig, NGINX, |site| site.nginx_web(tls))
    }

    pub fn nginx_stream(rig: &'a Rig, key: &str, backend: u16) -> Self {
        Self::start(rig, NGINX, |site| site.nginx_stream(key, backend))
    }

    pub fn rustls(rig: &'a Rig, key: &str, backend: u16) -> Self {
        let (port, mut command) = (free_port(), rig.program(&built("donjon-bench-terminator")));
        Self::spawn(rig, command.args([key, &port.to_string(), &backend.to_string()]), port)
    }

    /// `more` is further lines of its configuration.
    pub fn apache(rig: &'a Rig, tls: Option<(&str, KeySource)>, more: &str) -> Self {
        Self::start(rig, APACHE, |site| site.apache(tls, more))
    }

    fn start(rig: &'a Rig, line: &[&str], configure: impl Fn(Site) -> String) -> Self {
        let port = free_port();
        let configuration = configure(Site { folder: rig.machine.path(""), port });
        // Seeing that it is not root, a server keeps its user, who can reach the files and the store.
        let mut command = rig.program("unshare");
        command.args(["--map-user=65534", "--map-group=65534"]).args(line);
        command.arg(rig.machine.file(&format!("{port}.conf"), configuration));
        command.env("DONJON_HOME", rig.machine.home());
        command.env("PKCS11_MODULE_PATH", built("libdonjon_pkcs11.so"));
        Self::spawn(rig, &mut command, port)
    }

    fn spawn(rig: &'a Rig, command: &mut Command, port: u16) -> Self {
        let mut child = in_own_session(command).stdin(Stdio::null()).spawn().unwrap();
        eventually("the server listens", || {
            assert!(child.try_wait().unwrap().is_none(), "{command:?} has ended");
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        Self { port, pid: child.id(), rig, child: Some(child) }
    }

    pub fn resident_bytes(&self) -> f64 {
        let processes = children_of(self.pid).into_iter().chain([self.pid]);
        processes.flat_map(|pid| memory(pid, "RssAnon")).sum()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        match &mut self.child {
            None => drop(self.rig.machine.donjon(&["stop", &format!("tls-{}", self.port)])),
            Some(child) => {
                signal(self.pid, "TERM");
                let _ = child.wait();
            }
        }
    }
}
