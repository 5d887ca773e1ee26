//! Launches `puppet.c` as a split bundle, and drives its processes.

use std::fmt::Display;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use donjon_channel::descriptor;
use donjon_home::Home;
use donjon_host::bundle::{LOADER, Label, Source, Sources, Tree};
use donjon_host::launcher::{Instance, Launcher, Setup};
use donjon_protocol::control::{Ask, Notice, Reply};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_tests::{Machine, Outcome, executable};
use rustix::net::RecvFlags;

pub const MEMORY: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Rig {
    pub machine: Machine,
    pub instance: Arc<Instance>,
    pub core: Puppet,
    pub init: Puppet,
    link: UnixStream,
    notices: UnixStream,
}

/// The bundle, in the machine's cache. Its other files aim at the sandbox's own folders.
pub fn bundle(machine: &Machine, name: Option<&str>, limits: Limits) -> (Launcher, Label, Tree) {
    let (source, program) =
        (machine.file("puppet.c", include_str!("puppet.c")), machine.path("puppet"));
    let options = ["-static-pie", "-O1", "-Wall", "-Wno-unused-result", "-o", &program, &source];
    Outcome::of(Command::new("cc").args(options), b"").ok();
    let programs = [format!("lib/{LOADER}"), "core".into()];
    let mut sources = Sources::from(programs.map(|it| (it, Source::File(program.clone().into()))));
    for folder in ["etc", "proc", "dev", "sys", "tmp", "usr/bin"] {
        sources.insert(format!("{folder}/planted"), Source::Bytes(b"planted".into()));
    }
    let home = Home::at(&machine.home()).unwrap();
    let launcher = Launcher { executable: executable(), ..Launcher::new(&home).unwrap() };
    let tree = launcher.trees.build(&sources).unwrap();
    let identity = Identity {
        kind: Kind::Native,
        platform: Platform::Process,
        owner: Secret::random().public_key(),
        name: name.map(|name| name.parse().unwrap()),
        tree: tree.digest,
        runtime: String::new(),
        limits: Limits { memory: MEMORY, ..limits },
        pin: None,
        unlock: Unlock::Platform,
    };
    (launcher, Label { identity, signed: None }, tree)
}

impl Rig {
    pub fn run() -> Self {
        Self::on(Machine::default(), None, Limits::default())
    }

    pub fn named() -> Self {
        Self::on(Machine::default(), Some("app"), Limits::default())
    }

    pub fn on(machine: Machine, name: Option<&str>, limits: Limits) -> Self {
        let (launcher, label, tree) = bundle(&machine, name, limits);
        let setup = Setup::new(&launcher, &label, &tree).unwrap();
        let instance = Instance::start(&launcher, setup, None).unwrap();
        let core = Puppet::at(instance.connect().unwrap());
        let [link, notices] = [(); 2].map(|()| Puppet::at(receive(&core.0, &mut [0]).unwrap()).0);
        let init = Puppet::at(ask(&link, &Ask::Sandbox).1.unwrap());
        Self { machine, instance, core, init, link, notices }
    }

    pub fn ask(&self, what: &Ask) -> (Reply, Option<OwnedFd>) {
        ask(&self.link, what)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.instance.kill_after(Duration::ZERO);
        let _ = self.link.shutdown(std::net::Shutdown::Both);
        if !std::thread::panicking() {
            self.instance.wait();
        }
    }
}

fn receive(socket: &UnixStream, bytes: &mut [u8]) -> Option<OwnedFd> {
    let mut attached = None;
    descriptor::receive(socket, bytes, &mut attached, RecvFlags::empty()).unwrap();
    attached
}

fn ask(link: &UnixStream, ask: &Ask) -> (Reply, Option<OwnedFd>) {
    descriptor::send(link, &frame(ask), None).unwrap();
    let mut reply = [0; 256];
    let attached = receive(link, &mut reply);
    (read_frame(&reply[..], reply.len()).unwrap(), attached)
}

/// One thread of the bundle's program.
pub struct Puppet(UnixStream);

impl Puppet {
    fn at(socket: OwnedFd) -> Self {
        let socket = UnixStream::from(socket);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// Does not wait for the answer.
    pub fn tell(&self, line: &str, descriptor: Option<BorrowedFd>) {
        descriptor::send(&self.0, line.as_bytes(), descriptor).unwrap();
    }

    #[track_caller]
    pub fn obey(&self, line: &str, descriptor: Option<BorrowedFd>) -> i64 {
        self.tell(line, descriptor);
        let mut result = [0; 8];
        (&self.0).read_exact(&mut result).expect(line);
        i64::from_ne_bytes(result)
    }

    /// Makes a system call. Gives its result, or its errno below zero.
    #[track_caller]
    pub fn call(&self, number: i64, arguments: impl Display) -> i64 {
        self.obey(&format!("call {number} {arguments}"), None)
    }

    pub fn open(&self, path: &str, flags: i32) -> i64 {
        self.call(libc::SYS_open, format!("{path} {flags} 0600"))
    }

    /// What the last call left at `@`.
    pub fn buffer(&self) -> Vec<u8> {
        let mut bytes = vec![0; 16384];
        self.obey("show", None);
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        let file = self.open(path, libc::O_RDONLY);
        assert!(file >= 0, "cannot open {path}: errno {}", -file);
        let length = self.call(libc::SYS_read, format!("{file} @ 16384"));
        self.call(libc::SYS_close, file);
        String::from_utf8_lossy(&self.buffer()[..length as usize]).into()
    }

    /// A new process, after an `execve`, and its id.
    pub fn child(&self) -> (Self, u32) {
        self.another("spawn")
    }

    pub fn thread(&self) -> Self {
        self.another("thread").0
    }

    fn another(&self, verb: &str) -> (Self, u32) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let id = self.obey(verb, Some(theirs.as_fd()));
        (Self::at(ours.into()), id.try_into().unwrap())
    }
}
