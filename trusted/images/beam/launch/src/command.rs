//! The emulator's arguments and environment.

use std::collections::BTreeMap;
use std::path::Path;

use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Platform;

use crate::flags::words;

pub type Variables = BTreeMap<String, String>;

/// Where the runtime's OTP applications lie, if it has any.
pub const OTP: &str = "/otp";
/// Where the image's own modules lie.
pub const AGENT: &str = "/work/agent";

/// Flags that would start a program, need a terminal, or open the node to distribution.
const DROPPED: [&str; 9] = [
    "-detached",
    "-dist_listen",
    "-epmd_module",
    "-erl_epmd_port",
    "-heart",
    "-proto_dist",
    "-remsh",
    "-ssl_dist_optfile",
    "-start_epmd",
];

pub struct Command {
    pub variables: Variables,
    pub(crate) root: String,
    emulator: Vec<String>,
    init: Vec<String>,
    pub(crate) extra: Vec<String>,
}

impl Command {
    pub(crate) fn new(variables: Variables) -> Result<Self, Fault> {
        let (root, emulator, init, extra) = (OTP.into(), Vec::new(), Vec::new(), Vec::new());
        let mut command = Self { variables, root, emulator, init, extra };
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

    pub(crate) fn has(&self, flag: &str) -> bool {
        self.init.iter().any(|word| word == flag)
    }

    pub(crate) fn add_from_variable(&mut self, name: &str) -> Result<(), Fault> {
        self.add_flags(words(self.variables.get(name).map_or("", String::as_str))?)
    }

    /// Sorts flags as `erl` does: those with a plus are the emulator's, the rest are init's.
    pub(crate) fn add_flags(&mut self, words: Vec<String>) -> Result<(), Fault> {
        let is_value = |word: &String| match word.strip_prefix('-') {
            Some(rest) => rest.starts_with(|c: char| c.is_ascii_digit()),
            None => !word.starts_with('+'),
        };
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            match word.as_str() {
                "-extra" => self.extra.extend(words.by_ref()),
                "-env" => self.variables.extend(words.next().zip(words.next())),
                "-args_file" => {
                    return Err(Fault::failed("-args_file is not read: put its flags in vm.args"));
                }
                flag if DROPPED.contains(&flag) => while words.next_if(is_value).is_some() {},
                flag if flag.starts_with('+') => {
                    self.emulator.push(flag.replacen('+', "-", 1));
                    self.emulator.extend(words.next_if(is_value));
                }
                _ => self.init.push(word),
            }
        }
        Ok(())
    }

    /// The whole command line, with the program's own `arguments` last. `node` is its name in a cluster.
    pub fn finish(
        mut self,
        platform: Platform,
        node: Option<&str>,
        arguments: &[String],
    ) -> Result<(Vec<String>, Variables), Fault> {
        self.add_from_variable("ERL_FLAGS")?;
        self.add_from_variable("ERL_ZFLAGS")?;
        // Mnesia's files belong to a node name, which must not change with the OTP or the machine.
        for (flag, host) in [("-sname", "@localhost"), ("-name", "@localhost.localdomain")] {
            let name = self.init.iter_mut().skip_while(|word| *word != flag).nth(1);
            name.into_iter().filter(|name| !name.contains('@')).for_each(|name| *name += host);
        }
        if let Some(node) = node {
            self.join(node)?;
        } else if self.has("-sname") || self.has("-name") {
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
        if platform == Platform::Sgx {
            // An enclave's address space and threads are fixed when it is built.
            let cores = std::thread::available_parallelism().map_or(1, usize::from).min(32);
            let cores = format!("{cores}:{cores}");
            line.extend(["-MIscs", "64", "-SDio", "4", "-S", &cores].map(Into::into));
            // A scheduler that waits busily yields over and over, and each yield leaves the enclave.
            line.extend(["-sbwt", "none", "-sbwtdcpu", "none", "-sbwtdio", "none"].map(Into::into));
        }
        line.extend(self.emulator);
        if platform == Platform::Sgx {
            // Gramine has no timerfd, without which a polling scheduler's timers never fire.
            line.extend(["-IOs", "false"].map(Into::into));
        }
        let home = self.variables.get("HOME").map_or("/", String::as_str);
        let place = ["--", "-root", &self.root, "-bindir", &bin, "-progname", "erl", "--"];
        line.extend(place.into_iter().chain(["-home", home, "--", "-noshell"]).map(Into::into));
        line.extend(self.init.into_iter().chain(["-extra".into()]).chain(self.extra));
        line.extend_from_slice(arguments);
        self.variables.extend([("ROOTDIR".into(), self.root), ("BINDIR".into(), bin)]);
        Ok((line, self.variables))
    }
}
