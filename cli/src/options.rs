//! The groups of options that several commands share, and how their values are read.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use donjon_admin::MadeOn;
use donjon_admin::workload::{Workload, env_file};
use donjon_local_files::read_text;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::identity::{Identity, Kind, MAX_STOP_TIMEOUT, Platform, Unlock};
use donjon_protocol::network::{BadRule, Destination, Ports, Transport};
use donjon_protocol::text::Escaped;
use donjon_session::record::Trust;
use donjon_verifier::Policy;

use crate::Usage;

#[derive(Args, Default)]
#[command(next_help_heading = "The enclave (all of this is measured)")]
pub struct Launch {
    /// process (the default) or sgx
    #[arg(long, value_parser = platform)]
    pub platform: Option<Platform>,
    /// With sgx: run under gramine-direct, with simulated evidence
    #[arg(long)]
    pub simulate: bool,
    /// Allow a move from hardware to a simulated platform, whose root can then read all the state (not measured)
    #[arg(long)]
    pub expose_secrets: bool,
    /// An installed OTP, or a release whose needs decide [default: the erl on PATH]
    #[arg(long, value_name = "OTP-FOLDER|RELEASE")]
    pub runtime: Option<PathBuf>,
    /// Take this code and no other, not even from the owner
    #[arg(long, value_name = "FILE")]
    pub pin: Option<PathBuf>,
    /// Of a run: whether its pin covers C modules.
    #[arg(skip)]
    pub pin_c_modules: bool,
    /// Of a run: the words after its FILE.
    #[arg(skip)]
    pub pin_arguments: Vec<String>,
    /// With --pin: what may be called [default: the pinned module's exports]
    #[arg(long, value_name = "MODULE:FUNCTION", requires = "pin")]
    pub expose: Vec<String>,
    /// The most memory that the enclave may use [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
    /// How many processors the workload may keep busy; 0 for all
    #[arg(long, value_name = "N")]
    pub cpus: Option<u16>,
    /// Put this program, with its libraries, on the workload's PATH, or `none`
    #[arg(long, value_name = "PROGRAM")]
    pub with: Vec<PathBuf>,
    /// Of a whole run, or of each call; 0 for none
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// How long the workload may take to end, before it is killed; at most 10m [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = stop_timeout)]
    pub stop_timeout: Option<Duration>,
    /// Ports of the workload's that can be reached from outside, or `none`
    #[arg(long, value_name = LISTEN_RULE, value_delimiter = ',', value_parser = rule::<Ports>)]
    pub allow_listen: Vec<Rule<Ports>>,
    /// Where it may connect to, or `none`; a bare port is at any address but link-local ones
    #[arg(long, value_name = CONNECT_RULE, value_delimiter = ',')]
    #[arg(value_parser = rule::<Destination>)]
    pub allow_connect: Vec<Rule<Destination>>,
    /// A UNIX socket of the host's that a tls enclave may connect to, or `none`
    #[arg(long, value_name = "PATH", value_parser = socket)]
    pub allow_socket: Vec<String>,
    /// Join the cluster of your enclave at this address, or of this name (not measured)
    #[arg(long, value_name = "HOST:PORT|NAME")]
    pub join: Option<String>,
    /// Who opens the sealed state at boot: platform (the default) or owner
    #[arg(long, value_name = "WHO", value_parser = unlock)]
    pub unlock: Option<Unlock>,
}

impl Launch {
    /// The rules of an option that is not given stay. Call it once the platform has been chosen.
    pub fn set_network_rules(&self, identity: &mut Identity) -> std::result::Result<(), Usage> {
        let limits = &mut identity.limits;
        if !self.allow_listen.is_empty() {
            limits.set_listen_rules(self.allow_listen.iter().flat_map(|rule| rule.0));
        }
        if !self.allow_connect.is_empty() {
            limits.set_connect_rules(self.allow_connect.iter().flat_map(|rule| rule.0.clone()));
        }
        let checked = match identity.platform {
            Platform::Process if identity.kind.runs_code() => limits.check_rule_counts(),
            _ => limits.reduce_to_tcp_ports(),
        };
        checked.map_err(|error| Usage(error.to_string()))
    }
}

pub const LISTEN_RULE: &str = "PORT[-PORT][/udp]";
pub const CONNECT_RULE: &str = "[HOST:|CIDR:]PORT[/udp]";

/// `None` is the word `none`, which lets `upgrade` take rules away.
#[derive(Clone)]
pub struct Rule<T>(pub Option<T>);

impl<T: From<Ports>> Rule<T> {
    pub fn tcp(port: &u16) -> Self {
        Self(Some(Ports::one(Transport::Tcp, *port).into()))
    }
}

#[derive(Args, Default)]
#[command(next_help_heading = "The host")]
pub struct Remote {
    /// A `donjon serve` [default: this machine]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub on: Option<String>,
    #[command(flatten)]
    pub trust: Trusting,
}

#[derive(Args, Default)]
pub struct Trusting {
    /// What hardware evidence to accept, in TOML
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Accept simulated evidence from the host with this key (`donjon whoami --host`)
    #[arg(long, value_name = "HOSTKEY")]
    pub trust_simulated: Option<PublicKey>,
}

impl Trusting {
    /// What is not given stays as it is in `earlier`.
    pub fn over(&self, earlier: Trust) -> Result<Trust> {
        let policy =
            self.policy.as_deref().map(|path| read_policy(path).map(|(bytes, _)| bytes.into()));
        Ok(Trust {
            policy: policy.transpose()?.or(earlier.policy),
            simulated_host: self.trust_simulated.or(earlier.simulated_host),
        })
    }
}

pub fn read_policy(path: &Path) -> Result<(Vec<u8>, Policy)> {
    let bytes = donjon_local_files::read(path, donjon_local_files::MAX_TEXT)?;
    let policy =
        Policy::from_bytes(&bytes).map_err(|error| anyhow!("{}: {error}", path.display()))?;
    Ok((bytes, policy))
}

#[derive(Args, Default)]
pub struct Give {
    /// Set a variable inside; NAME alone passes on its value here
    #[arg(long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// Set the variables in this file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// Put this file or folder into the workload's working directory
    #[arg(long, value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// Let a Lua program load C modules from LUA_CPATH
    #[arg(long)]
    pub c_modules: bool,
}

impl Give {
    pub fn is_empty(&self) -> bool {
        self.env.is_empty() && self.env_file.is_empty() && self.file.is_empty()
    }

    /// No file may be larger than `limit`.
    pub fn with_code(&self, code: &[PathBuf], limit: u64) -> Result<Workload> {
        let mut workload = Workload::default();
        workload.c_modules = self.c_modules;
        for path in &self.env_file {
            let variables = env_file::parse(&read_text(path)?)
                .map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
            workload.variables.extend(variables);
        }
        for assignment in &self.env {
            let (name, value) = match assignment.split_once('=') {
                Some((name, value)) => (name, value.into()),
                None => {
                    let unset = || {
                        Usage(format!(
                            "--env {} has no =VALUE, and is not set here",
                            Escaped(assignment)
                        ))
                    };
                    (assignment.as_str(), std::env::var(assignment).ok().with_context(unset)?)
                }
            };
            if name.contains(char::is_whitespace) {
                let name = Escaped(name);
                anyhow::bail!(Usage(format!(
                    "the name `{name}` has a space; write --env NAME=VALUE"
                )));
            }
            workload.variables.insert(name.into(), value);
        }
        self.file.iter().try_for_each(|path| workload.add_file(path, limit))?;
        code.iter().try_for_each(|path| crate::loading::add(&mut workload, path, limit))?;
        Ok(workload)
    }
}

type Parsed<T> = std::result::Result<T, String>;

pub fn kind(text: &str) -> Parsed<Kind> {
    let known = Kind::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    let advice = "the kinds are beam, lua, native, keys and tls; an enclave's name follows --name";
    known.ok_or(advice.into())
}

fn platform(text: &str) -> Parsed<Platform> {
    let known = [Platform::Process, Platform::Sgx]
        .into_iter()
        .find(|it| it.to_string().eq_ignore_ascii_case(text));
    known.ok_or("enclaves are launched on process or sgx".into())
}

fn unlock(text: &str) -> Parsed<Unlock> {
    match text.to_lowercase().as_str() {
        "platform" => Ok(Unlock::Platform),
        "owner" => Ok(Unlock::Owner),
        _ => Err("it is platform or owner".into()),
    }
}

pub fn made_on(text: &str) -> Parsed<MadeOn> {
    match text.to_lowercase().as_str() {
        "hardware" => Ok(MadeOn::Hardware),
        "simulated" => Ok(MadeOn::Simulated),
        _ => Err("it is hardware or simulated".into()),
    }
}

pub fn size(text: &str) -> Parsed<u64> {
    let text = text.to_uppercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = text[number.len()..].trim_end_matches('B').trim_end_matches('I');
    let shift =
        [("K", 10), ("M", 20), ("G", 30), ("T", 40)].into_iter().find(|(name, _)| *name == unit);
    let bytes = shift
        .zip(number.trim().parse::<f64>().ok())
        .map(|((_, shift), it)| it * (1u64 << shift) as f64);
    let bytes = bytes.filter(|bytes| (1e6..1e15).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("write a size of 1M or more, such as 256M or 2G".into())
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let duration = humantime::parse_duration(text).ok().filter(|it| it.as_secs() < 1 << 32);
    duration.ok_or("write a time with its unit, such as 500ms, 10s or 1h".into())
}

fn stop_timeout(text: &str) -> Parsed<Duration> {
    Some(duration(text)?).filter(|it| *it <= MAX_STOP_TIMEOUT).ok_or("it may be 10m at most".into())
}

fn rule<T: FromStr<Err = BadRule>>(text: &str) -> std::result::Result<Rule<T>, BadRule> {
    (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose().map(Rule)
}

pub fn socket(text: &str) -> Parsed<String> {
    match text.starts_with('/') || text == "none" {
        true => Ok(text.into()),
        false => Err("write the socket's whole path, such as /run/app.sock".into()),
    }
}

pub fn address_or_socket(text: &str) -> Parsed<String> {
    if text.starts_with('/') { Ok(text.into()) } else { address(text) }
}

pub fn address(text: &str) -> Parsed<String> {
    let parts =
        text.rsplit_once(':').filter(|(host, _)| !host.is_empty() && !host.contains(['/', ' ']));
    parts
        .and_then(|(_, number)| number.trim().parse::<NonZeroU16>().ok())
        .map(|_| text.into())
        .ok_or("write it as HOST:PORT".into())
}
