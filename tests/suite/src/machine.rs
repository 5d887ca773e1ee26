//! A machine: a folder to work in, a `DONJON_HOME`, and perhaps a user and a network of its own.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use donjon_admin::{Enclave, Opening, owner_key};
use donjon_local_files::Home;
use donjon_protocol::crypto::Secret;
use donjon_session::Session;
use donjon_session::record::Record;
use donjon_test_needs::guest_files;

use crate::{
    Outcome, Platform, Process, checkout, eventually, executable, newest_otp, platform, signal,
    variables_of,
};

pub struct Machine {
    folder: tempfile::TempDir,
    /// The words that run `donjon`: any wrappers, such as `setpriv`, and then its path.
    program: Vec<String>,
    /// Where it has the kernel for a VM.
    guest: PathBuf,
}

impl Default for Machine {
    fn default() -> Self {
        let folder = tempfile::Builder::new().prefix("donjon-test-").tempdir().unwrap();
        Self { folder, program: vec![executable().display().to_string()], guest: guest_files() }
    }
}

impl Machine {
    /// Runs as `uid` without privileges, in the network namespace if one is named. Needs root.
    pub fn of_user(uid: u32, network: Option<&str>) -> Self {
        let mut machine = Self::default();
        // The user may not be able to read the checkout, so it gets a copy. `cp` makes that: if
        // this process opened the file for writing, another test's fork could inherit it and make
        // it busy.
        Outcome::of(Command::new("cp").arg(executable()).arg(machine.path("donjon")), b"").ok();
        std::os::unix::fs::chown(machine.folder.path(), Some(uid), Some(uid)).unwrap();
        let network = network.map_or(String::new(), |name| format!("ip netns exec {name} "));
        let wrapper = format!("{network}setpriv --reuid {uid} --regid {uid} --clear-groups");
        // `/dev/fuse` may be root's alone here. The user gets a device node that is open to all, as
        // it is on an ordinary machine.
        let node = machine.path("fuse");
        Outcome::of(Command::new("mknod").args(["-m", "666", &node, "c", "10", "229"]), b"").ok();
        let bind = r#"mount --bind "$0" /dev/fuse && exec "$@""#;
        // The guest's kernel lies in root's home, and is small enough to copy.
        if platform() == Platform::Vm {
            Outcome::of(
                Command::new("cp").arg("-r").arg(guest_files()).arg(machine.path("guest")),
                b"",
            )
            .ok();
            machine.guest = machine.path("guest").into();
        }
        let private = ["unshare", "--mount", "sh", "-c", bind, &node].into_iter();
        machine.program = private
            .chain(wrapper.split(' '))
            .map(Into::into)
            .chain([machine.path("donjon")])
            .collect();
        machine
    }

    /// The path of a file in the working directory.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    /// Writes a file, and gives its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// `run`, `start` and `pack` get the platform that is being tested, unless they name one.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).args(&arguments[..1]);
        if ["run", "start", "pack"].contains(&arguments[0]) && !arguments.contains(&"--platform") {
            command.args(platform().options());
        }
        // A VM counts for more than three times its `--memory`.
        let has_quota = arguments.iter().any(|it| it.starts_with("--max-memory"));
        if platform() == Platform::Vm && arguments[0] == "serve" && !has_quota {
            command.args(["--max-memory", "16G"]);
        }
        if let (Ok(policy), "run" | "start" | "connect" | "verify", false) =
            (std::env::var("DONJON_TEST_POLICY"), arguments[0], arguments.contains(&"--policy"))
        {
            command.args(["--policy", &policy]);
        }
        let path = format!("{}:{}/bin", std::env::var("PATH").unwrap(), newest_otp());
        command
            .args(&arguments[1..])
            .current_dir(&self.folder)
            .env("DONJON_HOME", self.home())
            .env("DONJON_GUEST_ROOT", &self.guest)
            .env("PATH", path);
        for name in ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
            command.env_remove(name);
        }
        // Only tests on real hardware may reach Intel's and AMD's services.
        if platform() != Platform::Hardware {
            command.envs(
                ["DONJON_PCCS_URL", "DONJON_AMD_KDS_URL"].map(|name| (name, "http://127.0.0.1:1")),
            );
        }
        command
    }

    pub fn donjon(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments), b"")
    }

    /// Runs `donjon` with the words of `line` as its arguments.
    pub fn line(&self, line: &str) -> Outcome {
        self.donjon(&line.split_whitespace().collect::<Vec<_>>())
    }

    /// A script of the checkout that runs `donjon`, and passes its arguments on to `start`.
    pub fn demo(&self, script: &str) -> Command {
        std::os::unix::fs::symlink(executable(), self.path("donjon")).unwrap();
        let (start, mut demo) = (self.command(&["start"]), Command::new(checkout().join(script)));
        demo.args(start.get_args().skip(1))
            .envs(variables_of(&start))
            .env("PATH", format!("{}:{}", self.path(""), std::env::var("PATH").unwrap()));
        demo
    }

    /// Writes `ca.pem`, and `cert.pem` and `key.pem` for `localhost`, issued by that authority.
    pub fn make_certificates(&self) {
        let new = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let authority = "-subj /CN=authority -keyout ca.key -out ca.pem";
        let leaf = "-subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
        for options in [authority, leaf] {
            let mut openssl = Command::new("openssl");
            openssl.args(new.split(' ')).args(options.split(' ')).current_dir(&self.folder);
            Outcome::of(&mut openssl, b"").ok();
        }
    }

    /// Starts `launch` or `serve`, and returns once it listens.
    pub fn daemon(&self, arguments: &[&str]) -> Daemon {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let log = self.path(&format!("daemon-{}.log", NEXT.fetch_add(1, Ordering::Relaxed)));
        Daemon::start(self.command(arguments), log)
    }

    pub fn owner_key(&self) -> Secret {
        let home = Home::at(&self.home()).unwrap();
        owner_key::load_or_make(&home, || unreachable!("it has no passphrase")).unwrap()
    }

    /// The owner's handle on an enclave, made from this machine's record of it.
    pub fn enclave_named(&self, name: &str) -> Enclave {
        let (home, name) = (Home::at(&self.home()).unwrap(), name.parse().unwrap());
        let record = Record::require(&home, &name).unwrap();
        Enclave::new(&home, &name, record, || Ok(self.owner_key())).unwrap()
    }

    #[track_caller]
    pub fn session_with(&self, name: &str) -> Session {
        self.enclave_named(name).open(Opening::Never).unwrap()
    }

    pub fn whoami(&self) -> String {
        self.donjon(&["whoami"]).ok()
    }

    pub fn host_key(&self) -> String {
        self.donjon(&["whoami", "--host"]).ok()
    }

    /// The enclave's entry in `ps --json`, or null if it has none.
    pub fn ps_entry(&self, name: &str) -> serde_json::Value {
        let all = self.donjon(&["ps", "--json"]).json();
        all.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
    }

    /// Has the host refuse every change to a named enclave's root, until the result is dropped.
    pub fn refuse_writes(&self, name: &str) -> tempfile::TempDir {
        let sealed = self.home().join(format!("enclaves/{name}/sealed"));
        eventually("a folder takes the place of the root's draft", || {
            let _ = fs::remove_file(sealed.join("draft.tmp"));
            tempfile::Builder::new().prefix("draft.tmp").rand_bytes(0).tempdir_in(&sealed).ok()
        })
    }

    /// The id of a named enclave's process, once it has one.
    pub fn pid(&self, name: &str) -> u32 {
        eventually("the enclave has a process", || self.ps_entry(name)["pid"].as_u64()) as u32
    }

    /// The id of the process that runs a named enclave's workload, or else the enclave's own.
    pub fn workload_pid(&self, name: &str) -> u32 {
        eventually("the enclave has a process", || {
            let entry = self.ps_entry(name);
            entry["workload_pid"].as_u64().or(entry["pid"].as_u64())
        }) as u32
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        for enclave in fs::read_dir(self.home().join("enclaves")).into_iter().flatten().flatten() {
            if enclave.path().join("socket").exists() {
                self.donjon(&["stop", &enclave.file_name().to_string_lossy()]);
            }
        }
    }
}

/// A host's process. It is killed when dropped, and its enclaves die with it.
pub struct Daemon {
    process: Process,
    log: String,
}

impl Daemon {
    pub fn start(mut command: Command, log: String) -> Self {
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let mut daemon = Self { process: Process::spawn(child), log };
        eventually("the host listens", || {
            assert!(
                daemon.process.0.try_wait().unwrap().is_none(),
                "the host exited: {}",
                daemon.log()
            );
            daemon.log().contains(" listens on ").then_some(())
        });
        daemon
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Asks it to shut down, and gives its exit status.
    pub fn terminate(mut self) -> Option<i32> {
        signal(self.pid(), "TERM");
        self.process.0.wait().unwrap().code()
    }
}
