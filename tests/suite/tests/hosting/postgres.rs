//! A throwaway PostgreSQL on loopback, which takes only TLS and a password.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use donjon_tests::{Machine, Outcome, eventually, free_port, signal};

/// `initdb` wants a user that has a name.
const NOBODY: u32 = 65534;

pub struct Postgres {
    process: Child,
    pub port: u16,
    _machine: Machine,
}

fn programs() -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folder = versions.map(|it| it.path().join("bin")).find(|it| it.join("initdb").exists());
    folder.expect("PostgreSQL is installed")
}

impl Postgres {
    /// Its user is `ledger`. Also gives the certificate of its authority. Needs root.
    pub fn start(password: &str) -> (Self, Vec<u8>) {
        let (programs, machine, port) = (programs(), Machine::default(), free_port());
        machine.make_certificates();
        machine.file("password", password);
        for name in ["", "key.pem"] {
            std::os::unix::fs::chown(machine.path(name), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let command = |program: &str, arguments: &str| {
            let mut command = Command::new(programs.join(program));
            command.args(arguments.split(' ')).env_clear().current_dir(machine.path(""));
            command.uid(NOBODY).gid(NOBODY);
            command
        };
        Outcome::of(&mut command("initdb", "-D data -U ledger --pwfile password -N"), b"").ok();
        machine.file("data/pg_hba.conf", "hostssl all ledger 127.0.0.1/32 scram-sha-256\n");
        let settings = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nssl = on\n\
                        ssl_cert_file = '../cert.pem'\nssl_key_file = '../key.pem'\n";
        machine.file("data/postgresql.conf", settings);

        let (log, authority) = (machine.path("log"), fs::read(machine.path("ca.pem")).unwrap());
        let mut server = command("postgres", &format!("-D data -p {port}"));
        let process = server.stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut postgres = Self { process, port, _machine: machine };
        eventually("PostgreSQL is ready", || {
            let said = fs::read_to_string(&log).unwrap();
            assert!(postgres.process.try_wait().unwrap().is_none(), "PostgreSQL exited: {said}");
            said.contains("ready to accept connections").then_some(())
        });
        (postgres, authority)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike SIGKILL, this takes its children and its shared memory along.
        if let Ok(None) = self.process.try_wait() {
            signal(self.process.id(), "QUIT");
            let _ = self.process.wait();
        }
    }
}
