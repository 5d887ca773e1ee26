//! Servers that run beside a test, and a network with nothing else on it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use donjon_tests::{Process, eventually};

use super::Front;

pub struct Program(Process);

impl Program {
    /// Returns once it listens on `port`. Its input stays open, and it writes to `PORT.log`.
    pub fn start(front: &Front, words: &[&str], port: u16) -> Self {
        let (name, mut command) = (format!("{port}.log"), Command::new(words[0]));
        let log = File::create(front.path(&name)).unwrap();
        command.args(&words[1..]).current_dir(front.path("")).stdin(Stdio::piped());
        // Apache ends by signalling its whole group.
        command.stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        let mut program = Self(Process::spawn(&mut command));
        eventually("the server listens", || {
            assert!(program.0.0.try_wait().unwrap().is_none(), "{words:?}: {}", front.read(&name));
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        program
    }

    /// In one process, with the files of the machine's folder.
    pub fn apache(front: &Front, port: u16, modules: &[&str], lines: &str) -> Self {
        let folder = front.path("");
        let modules = ["mpm_event", "authz_core"].iter().chain(modules).map(|name| {
            format!("LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so\n")
        });
        let common = format!(
            "ServerName example.org\nDefaultRuntimeDir {folder}\nPidFile {folder}/{port}.pid
            ErrorLog {folder}/{port}.log\nDocumentRoot {folder}\nKeepAliveTimeout 600
            User nobody\nGroup nogroup\nThreadsPerChild 4\nThreadStackSize 262144\n"
        );
        let file =
            front.file(&format!("{port}.conf"), modules.collect::<String>() + &common + lines);
        // Each further arena would add 64M to a core dump.
        Self::start(
            front,
            &["env", "MALLOC_ARENA_MAX=1", "/usr/sbin/apache2", "-X", "-f", &file],
            port,
        )
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }
}

/// Runs `test`, and all that it starts, with only a loopback interface of its own.
pub fn without_network(test: impl FnOnce() + Send) {
    let mut holder = Command::new("unshare");
    holder.args(["--net", "sh", "-c", "ip link set lo up && echo up && read end"]);
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let word = BufReader::new(holder.stdout.take().unwrap()).lines().next();
    assert_eq!(word.unwrap().unwrap(), "up");
    let network = File::open(format!("/proc/{}/ns/net", holder.id())).unwrap();
    holder.wait().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let kind = Some(rustix::thread::LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(network.as_fd(), kind).unwrap();
            test();
        });
    });
}
