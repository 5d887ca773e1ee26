//! The emulator's arguments and environment.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use donjon_beam_launch::{AGENT, DEFAULT_HOSTS, OTP, boot, member};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;

use crate::flags::words;
use crate::release::ReleaseFolder;
use crate::unsupported;

pub type Variables = BTreeMap<String, String>;

/// How deep one `-args_file` may lie within others.
const MAX_NESTING: usize = 16;

/// A command line that is being put together.
#[derive(Default)]
pub struct CommandBuilder {
    pub variables: Variables,
    pub(crate) root: String,
    pub(crate) release: Option<ReleaseFolder>,
    emulator: Vec<String>,
    init: Vec<String>,
    pub(crate) extra: Vec<String>,
    pub(crate) notices: Vec<String>,
    /// How many files of flags are being read.
    nesting: usize,
}

/// All that the emulator is started with.
#[derive(Debug)]
pub struct EmulatorCommand {
    pub line: Vec<String>,
    pub variables: Variables,
    /// The workload's own settings, for [`crate::inetrc::text`].
    pub inetrc: String,
    /// Lines for the log, about what the workload asked for and does not get.
    pub notices: Vec<String>,
    /// How often OTP itself will open a UDP socket as it boots, to ask for the host's name.
    pub udp_at_boot: usize,
}

impl CommandBuilder {
    pub(crate) fn new(variables: Variables) -> Result<Self, Fault> {
        let mut command = Self { variables, root: OTP.into(), ..Self::default() };
        command.add_from_variable("ERL_AFLAGS")?;
        Ok(command)
    }

    /// A node with nothing but OTP, waiting for calls.
    pub fn node(variables: Variables) -> Result<Self, Fault> {
        let mut command = Self::without_release(variables)?;
        command.add(&["-noinput", "-pa", AGENT, "-s", "donjon_agent"]);
        Ok(command)
    }

    /// Calls `main/1` in a `.erl` or `.beam` file.
    pub fn module(file: &str, variables: Variables) -> Result<Self, Fault> {
        let mut command = Self::without_release(variables)?;
        command.add(&["-pa", AGENT, "-s", "donjon_code", "run"]);
        command.extra.push(file.into());
        Ok(command)
    }

    /// `start` is the beginning of the file, where a `%%!` line may give flags.
    pub fn escript(file: &str, start: &str, variables: Variables) -> Result<Self, Fault> {
        let mut command = Self::without_release(variables)?;
        let flags = start.lines().skip(1).take(2).find_map(|line| line.strip_prefix("%%!"));
        command
            .add_flags(flags.unwrap_or_default().split_whitespace().map(Into::into).collect())?;
        command.add(&["-pa", AGENT, "-run", "escript", "start"]);
        command.variables.insert("ESCRIPT_NAME".into(), file.into());
        command.extra.push(file.into());
        Ok(command)
    }

    fn without_release(variables: Variables) -> Result<Self, Fault> {
        if !Path::new(OTP).exists() {
            return Err(Fault::failed(
                "this runtime came from a release and has no OTP of its own; \
                 deploy that release first, or give --runtime an OTP folder",
            ));
        }
        let mut command = Self::new(variables)?;
        command.add(&["-boot", &format!("{OTP}/bin/no_dot_erlang")]);
        Ok(command)
    }

    pub(crate) fn add(&mut self, words: &[&str]) {
        self.init.extend(words.iter().map(|word| word.to_string()));
    }

    /// Removes a flag wherever it stands, and gives its last value.
    pub(crate) fn take(&mut self, flag: &str) -> Option<String> {
        let mut value = None;
        while let Some(at) = self.init.iter().position(|word| word == flag) {
            value = self.init.drain(at..self.init.len().min(at + 2)).nth(1);
        }
        value
    }

    /// Removes one of an application's parameters, which come in pairs, and gives its last value.
    pub(crate) fn take_parameter(&mut self, application: &str, name: &str) -> Option<String> {
        let (mut value, mut at) = (None, 0);
        while at < self.init.len() {
            at += 1;
            let is_wanted = self.init[at - 1] == application;
            while is_wanted && self.init[at..].iter().take(2).filter(|it| is_value(it)).count() == 2
            {
                match self.init[at] == name {
                    true => value = self.init.drain(at..at + 2).nth(1),
                    false => at += 2,
                }
            }
        }
        value
    }

    /// Has the node evaluate this once it has booted, before all else.
    pub(crate) fn eval_first(&mut self, expression: &str) {
        self.init.splice(..0, ["-eval".into(), expression.into()]);
    }

    /// An empty variable counts as unset, as it does in the start scripts.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).filter(|value| !value.is_empty()).cloned()
    }

    pub(crate) fn ignore(&mut self, what: &str, reason: &str) {
        let notice = format!("{what} is ignored on sgx: {reason}");
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }

    pub(crate) fn has(&self, flag: &str) -> bool {
        self.init.iter().any(|word| word == flag)
    }

    pub(crate) fn add_from_variable(&mut self, name: &str) -> Result<(), Fault> {
        self.add_flags(words(self.variables.get(name).map_or("", String::as_str))?)
    }

    /// A relative path is tried in the working directory, and then in the release.
    pub(crate) fn add_args_file(&mut self, path: &str) -> Result<(), Fault> {
        let failed = |why: String| Fault::failed(format!("-args_file {}: {why}", Escaped(path)));
        if self.nesting == MAX_NESTING {
            return Err(failed(format!("it includes itself, or lies {MAX_NESTING} files deep")));
        }
        let bytes = fs::read(path).or_else(|_| fs::read(Path::new(&self.root).join(path)));
        let bytes = bytes.map_err(|error| {
            failed(format!("{error}; put it in the release, or send it with --file"))
        })?;
        self.nesting += 1;
        self.add_flags(words(&String::from_utf8_lossy(&bytes))?)?;
        self.nesting -= 1;
        Ok(())
    }

    /// Sorts flags as `erl` does: those with a plus are the emulator's, the rest are init's.
    pub(crate) fn add_flags(&mut self, words: Vec<String>) -> Result<(), Fault> {
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if let Some(reason) = unsupported::reason(&word) {
                let values: Vec<_> =
                    std::iter::from_fn(|| words.next_if(|it| is_value(it))).collect();
                if !unsupported::changes_nothing(&word, &values) {
                    self.ignore(&Escaped(&word).to_string(), reason);
                }
                continue;
            }
            match word.as_str() {
                "-extra" => self.extra.extend(words.by_ref()),
                "-env" => self.variables.extend(words.next().zip(words.next())),
                "-args_file" => self.add_args_file(&words.next().unwrap_or_default())?,
                flag if flag.starts_with('+') => {
                    self.emulator.push(flag.replacen('+', "-", 1));
                    self.emulator.extend(words.next_if(|it| is_value(it)));
                }
                _ => self.init.push(word),
            }
        }
        Ok(())
    }

    /// Makes the node a member of a cluster, under this name.
    fn join(&mut self, node: &str) -> Result<(), Fault> {
        member::REPLACED.into_iter().for_each(|flag| drop(self.take(flag)));
        self.add(&member::flags(node));
        let script = self.take("-boot").unwrap_or_default();
        boot::rewrite(Path::new(&script), &[member::CARRIER], None)?;
        self.add(&["-boot", boot::BOOT]);
        Ok(())
    }

    /// `arguments` are the program's, or those of a release's script. `node` is the node's name
    /// in its cluster.
    pub fn finish(
        mut self,
        node: Option<&str>,
        mut arguments: &[String],
    ) -> Result<EmulatorCommand, Fault> {
        if let Some(release) = self.release.take() {
            release.start(&mut self, std::mem::take(&mut arguments))?;
        }
        self.add_from_variable("ERL_FLAGS")?;
        self.add_from_variable("ERL_ZFLAGS")?;
        if self.variables.keys().any(|it| it.starts_with("ERL_OTP") && it.ends_with("_FLAGS")) {
            self.ignore("ERL_OTP<N>_FLAGS", "put those flags in ERL_FLAGS instead");
        }
        let inetrc = self.replace_inetrc();
        // Each of these would fail to start its program, and take down os_mon and then the node.
        for service in ["start_cpu_sup", "start_disksup", "start_memsup"] {
            self.take_parameter("-os_mon", service);
            self.add(&["-os_mon", service, "false"]);
        }
        // Mnesia's files belong to a node name, which must not change with the OTP or the machine.
        for (flag, host) in DEFAULT_HOSTS {
            let name = self.init.iter_mut().skip_while(|word| *word != flag).nth(1);
            name.into_iter().filter(|name| !name.contains('@')).for_each(|name| *name += host);
        }
        let mut udp_at_boot = 1;
        if let Some(node) = node {
            self.join(node)?;
        } else if self.has("-sname") || self.has("-name") {
            udp_at_boot += 1;
            self.add(&["-dist_listen", "false", "-start_epmd", "false"]);
            if !self.has("-setcookie") {
                self.add(&["-setcookie", &Nonce::random().to_string()]);
            }
        }
        // There are no locale files, from which OTP 26 and later would learn this.
        if !self.has("standard_io_encoding") {
            self.add(&["-kernel", "standard_io_encoding", "unicode"]);
        }
        let bin = format!("{}/bin", self.root);
        let mut line: Vec<String> = vec!["beam.smp".into(), "-Bd".into(), "-fnu".into()];
        // An enclave's address space and threads are fixed when it is built.
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(32);
        let cores = format!("{cores}:{cores}");
        line.extend(["-MIscs", "64", "-SDio", "4", "-S", &cores].map(Into::into));
        // A scheduler that waits busily yields over and over, and each yield leaves the enclave.
        line.extend(["-sbwt", "none", "-sbwtdcpu", "none", "-sbwtdio", "none"].map(Into::into));
        line.extend(self.emulator);
        // Gramine has no timerfd, without which a polling scheduler's timers never fire.
        line.extend(["-IOs", "false"].map(Into::into));
        let home = self.variables.get("HOME").map_or("/", String::as_str);
        let place = ["--", "-root", &self.root, "-bindir", &bin, "-progname", "erl", "--"];
        line.extend(place.into_iter().chain(["-home", home, "--", "-noshell"]).map(Into::into));
        line.extend(self.init.into_iter().chain(["-extra".into()]).chain(self.extra));
        line.extend_from_slice(arguments);
        self.variables.extend([("ROOTDIR".into(), self.root), ("BINDIR".into(), bin)]);
        Ok(EmulatorCommand {
            line,
            variables: self.variables,
            inetrc,
            notices: self.notices,
            udp_at_boot,
        })
    }
}

fn is_value(word: &str) -> bool {
    match word.strip_prefix('-') {
        Some(rest) => rest.starts_with(|c: char| c.is_ascii_digit()),
        None => !word.starts_with('+'),
    }
}
