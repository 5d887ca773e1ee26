//! Launches `puppet.c` as a split bundle, and drives its processes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use donjon_channel::descriptor;
use donjon_host::bundle::{self, FileSource, LOADER, Label, Sources, Trees};
use donjon_local_files::Home;
use donjon_protocol::control::{Ask, Notice, Reply};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE, Response};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_tests::{Daemon, Machine, Outcome, children_of, free_port};
use rustix::net::RecvFlags;

pub const MEMORY: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

/// The user and the privileges with which the launcher runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    Tester,
    RootWithoutCgroup,
    OrdinaryUser,
}

impl Host {
    pub fn all() -> [Self; 3] {
        [Self::Tester, Self::RootWithoutCgroup, Self::OrdinaryUser]
    }
}

pub struct Rig {
    pub launcher: Daemon,
    pub core: Puppet,
    pub init: Puppet,
    link: UnixStream,
    notices: UnixStream,
    port: u16,
    pub machine: Machine,
}

/// Writes the machine's file `bundle`. Its other files aim at the sandbox's own folders.
pub fn pack(machine: &Machine, limits: Limits) {
    let workshop = Machine::default();
    let (source, program) =
        (workshop.file("puppet.c", include_str!("puppet.c")), workshop.path("puppet"));
    let first_ask: String = frame(&Ask::Resolver).iter().map(|byte| format!("{byte},")).collect();
    let mut compiler = Command::new("cc");
    compiler.args(["-static-pie", "-Wall", "-Wno-unused-result", "-o", &program, &source]);
    Outcome::of(compiler.arg(format!("-DFIRST_ASK={first_ask}")), b"").ok();
    let programs = [format!("lib/{LOADER}"), "core".into()];
    let mut sources =
        Sources::from(programs.map(|it| (it, FileSource::File(program.clone().into()))));
    for folder in ["etc", "proc", "dev", "sys", "tmp", "usr/bin"] {
        sources.insert(format!("{folder}/planted"), FileSource::Bytes(b"planted".into()));
    }
    let tree = Trees::new(&Home::at(&workshop.home()).unwrap()).build(&sources).unwrap();
    let identity = Identity {
        kind: Kind::Native,
        platform: Platform::Process,
        owner: Secret::random().public_key(),
        name: Some("app".parse().unwrap()),
        tree: tree.digest,
        runtime: String::new(),
        limits: Limits { memory: limits.memory.max(MEMORY), ..limits },
        pin: None,
        unlock: Unlock::Platform,
        coordinator: None,
    };
    let file = File::create(machine.path("bundle")).unwrap();
    bundle::write(&Label::plain(identity), &tree, file).unwrap();
}

/// `donjon launch` of that file, after a script has changed a mount namespace of its own.
pub fn launch_after(machine: &Machine, port: u16, script: &str) -> Command {
    let launch = launch(machine, port);
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &format!(r#"{script} && exec "$0" "$@""#)]);
    command.arg(launch.get_program()).args(launch.get_args()).env("DONJON_HOME", machine.home());
    command
}

fn launch(machine: &Machine, port: u16) -> Command {
    machine.command(&["launch", &machine.path("bundle"), "--listen", &format!("127.0.0.1:{port}")])
}

impl Default for Rig {
    fn default() -> Self {
        Self::on(Host::Tester, Limits::default())
    }
}

impl Rig {
    pub fn on(host: Host, limits: Limits) -> Self {
        let machine = match host {
            Host::OrdinaryUser => Machine::of_user(61_015, None),
            _ => Machine::default(),
        };
        pack(&machine, limits);
        let port = free_port();
        let command = match host {
            Host::RootWithoutCgroup => {
                launch_after(&machine, port, "mount -t tmpfs none /sys/fs/cgroup")
            }
            _ => launch(&machine, port),
        };
        let launcher = Daemon::start(command, machine.path("log"));

        let socket = UnixStream::connect(machine.home().join("enclaves/app/socket")).unwrap();
        let core = Puppet::at(visit(socket).into());
        let [link, notices] = [(); 2].map(|()| Puppet::at(receive(&core.0, &mut [0]).unwrap()).0);
        let init = Puppet::at(ask(&link, &Ask::Sandbox).1.unwrap());
        Self { launcher, core, init, link, notices, port, machine }
    }

    pub fn ask(&self, what: &Ask) -> (Reply, Option<OwnedFd>) {
        ask(&self.link, what)
    }

    /// The next message that the launcher sends to the core.
    pub fn notice(&self) -> Notice {
        read_frame(&self.notices, 4096).unwrap()
    }

    /// A client's connection over TCP, and what the core is given for it.
    pub fn client(&self) -> (TcpStream, OwnedFd) {
        let client = visit(TcpStream::connect(("127.0.0.1", self.port)).unwrap());
        (client, receive(&self.notices, &mut [0; 64]).unwrap())
    }

    pub fn core_pid(&self) -> u32 {
        self.machine.pid("app")
    }

    pub fn keeper_pid(&self) -> u32 {
        let core = self.core_pid();
        children_of(self.launcher.pid()).into_iter().find(|pid| *pid != core).unwrap()
    }

    /// Of the process that has this id in the sandbox.
    pub fn host_pid(&self, id: u32) -> u32 {
        self.ask(&Ask::Workload(Some(id)));
        self.machine.ps_entry("app")["workload_pid"].as_u64().unwrap() as u32
    }

    /// How many processes there are in the PID namespace of `member`.
    pub fn processes_beside(member: u32) -> impl Fn() -> usize {
        let namespace = fs::read_link(format!("/proc/{member}/ns/pid")).unwrap();
        move || {
            let all = fs::read_dir("/proc").unwrap().flatten();
            all.flat_map(|it| fs::read_link(it.path().join("ns/pid")))
                .filter(|it| *it == namespace)
                .count()
        }
    }
}

fn visit<S: Read + Write>(mut socket: S) -> S {
    socket
        .write_all(&frame(&HostRequest::Connect { owner: None, name: "app".parse().unwrap() }))
        .unwrap();
    assert!(matches!(read_frame(&mut socket, MAX_HOST_MESSAGE).unwrap(), Response::Done));
    socket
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

    /// Makes a system call. Gives its result, or its errno negated.
    #[track_caller]
    pub fn call(&self, number: i64, arguments: impl Display) -> i64 {
        self.obey(&format!("call {number} {arguments}"), None)
    }

    pub fn open(&self, path: &str, flags: i32) -> i64 {
        self.call(libc::SYS_open, format!("{path} {flags} 0600"))
    }

    /// Puts bytes at `@`.
    pub fn fill(&self, bytes: &[u8]) {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(bytes).unwrap();
        let pipe = self.obey("take", Some(reader.as_fd()));
        self.call(libc::SYS_read, format!("{pipe} @ {}", bytes.len()));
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

    pub fn hand_over(&self, descriptor: i64) -> OwnedFd {
        self.obey(&format!("give {descriptor}"), None);
        receive(&self.0, &mut [0]).unwrap()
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
