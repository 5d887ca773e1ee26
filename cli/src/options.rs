//! The groups of options that several commands share, and how their values are read.

use std::ffi::OsStr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use donjon_admin::MadeOn;
use donjon_admin::workload::env_file;
use donjon_local_files::read_text;
use donjon_owner::UsageError;
use donjon_owner::options::{HostOptions, Inputs, LaunchOptions};
use donjon_protocol::coordinator::CoordinatorAddress;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::evidence::Tee;
use donjon_protocol::identity::{Kind, MAX_STOP_TIMEOUT, Platform, Unlock};
use donjon_protocol::network::{Destination, Ports};
use donjon_protocol::text::Escaped;

#[derive(Args, Clone)]
#[command(next_help_heading = "The enclave (all of this is measured)")]
pub struct LaunchArgs {
    /// process (the default), vm or sgx
    #[arg(long, value_parser = platform)]
    pub platform: Option<Platform>,
    /// With vm or sgx: run without the hardware, with simulated evidence
    #[arg(long)]
    pub simulate: bool,
    /// With vm: the hardware, tdx or snp
    #[arg(long, value_parser = tee)]
    pub tee: Option<Tee>,
    /// With vm: the build of OVMF that the hardware must measure
    #[arg(long, value_name = "FILE")]
    pub firmware: Option<PathBuf>,
    /// Allow a move from hardware to a simulated platform, whose root can then read all the state (not measured)
    #[arg(long)]
    pub expose_secrets: bool,
    /// An installed OTP, or a release whose needs decide [default: the erl on PATH]
    #[arg(long, value_name = "OTP-FOLDER|RELEASE")]
    pub runtime: Option<PathBuf>,
    /// Take this code and no other, not even from the owner
    #[arg(long, value_name = "FILE")]
    pub pin: Option<PathBuf>,
    /// With --pin: what may be called [default: the pinned module's exports]
    #[arg(long, value_name = "MODULE:FUNCTION", requires = "pin")]
    pub expose: Vec<String>,
    /// The most memory that the enclave may use [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
    /// How many processors the workload may keep busy; 0 for all, or for 2 in a VM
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
    #[arg(long, value_name = LISTEN_RULE, value_delimiter = ',', value_parser = or_none::<Ports>)]
    pub allow_listen: Vec<OrNone<Ports>>,
    /// Where it may connect to, or `none`; a bare port is at any address. A workload with a network
    /// of its own reaches link-local ones only if they are named
    #[arg(long, value_name = CONNECT_RULE, value_delimiter = ',')]
    #[arg(value_parser = or_none::<Destination>)]
    pub allow_connect: Vec<OrNone<Destination>>,
    /// A UNIX socket of the host's that a tls enclave may connect to, or `none`
    #[arg(long, value_name = "PATH", value_parser = socket)]
    pub allow_socket: Vec<String>,
    /// Join the cluster of your enclave at this address, or of this name (not measured)
    #[arg(long, value_name = "HOST:PORT|NAME")]
    pub join: Option<String>,
    /// Who opens the sealed state at boot: platform (the default) or owner
    #[arg(long, value_name = "WHO", value_parser = unlock)]
    pub unlock: Option<Unlock>,
    /// Have this `donjon coordinator` unlock it and keep it from being rolled back, or `none`; further addresses follow commas
    #[arg(long, value_name = "KEY@HOST:PORT", value_parser = or_none::<CoordinatorAddress>)]
    pub coordinator: Option<OrNone<CoordinatorAddress>>,
}

impl LaunchArgs {
    pub fn options(self) -> LaunchOptions {
        let unless_none = |text: &OsStr| text != "none";
        LaunchOptions {
            platform: self.platform,
            simulate: self.simulate,
            tee: self.tee,
            firmware: self.firmware,
            expose_secrets: self.expose_secrets,
            runtime: self.runtime,
            pin: self.pin,
            expose: self.expose,
            memory: self.memory,
            cpus: self.cpus,
            with: if_given(self.with, |it| unless_none(it.as_ref()).then_some(it)),
            timeout: self.timeout,
            stop_timeout: self.stop_timeout,
            allow_listen: if_given(self.allow_listen, |rule| rule.0),
            allow_connect: if_given(self.allow_connect, |rule| rule.0),
            allow_socket: if_given(self.allow_socket, |it| unless_none(it.as_ref()).then_some(it)),
            join: self.join,
            unlock: self.unlock,
            coordinator: self.coordinator.map(|it| it.0),
            ..LaunchOptions::default()
        }
    }
}

/// `None` for an option that is not given. One that is given as `none` is an empty list.
fn if_given<T, U>(values: Vec<T>, unless_none: impl FnMut(T) -> Option<U>) -> Option<Vec<U>> {
    (!values.is_empty()).then(|| values.into_iter().filter_map(unless_none).collect())
}

pub const LISTEN_RULE: &str = "PORT[-PORT][/udp]";
pub const CONNECT_RULE: &str = "[HOST:|CIDR:]PORT[/udp]";

/// `None` is the word `none`, which lets `upgrade` take something away.
#[derive(Clone)]
pub struct OrNone<T>(pub Option<T>);

#[derive(Args, Default)]
#[command(next_help_heading = "The host")]
pub struct HostArgs {
    /// A `donjon serve` [default: this machine]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub on: Option<String>,
    #[command(flatten)]
    pub trust: TrustArgs,
}

#[derive(Args, Default)]
pub struct TrustArgs {
    /// What hardware evidence to accept, in TOML
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Accept simulated evidence from the host with this key (`donjon whoami --host`)
    #[arg(long, value_name = "HOSTKEY")]
    pub trust_simulated: Option<PublicKey>,
}

impl HostArgs {
    pub fn options(self) -> HostOptions {
        HostOptions { on: self.on, ..self.trust.options() }
    }
}

impl TrustArgs {
    pub fn options(self) -> HostOptions {
        let Self { policy, trust_simulated } = self;
        HostOptions { policy, trust_simulated, ..HostOptions::default() }
    }
}

#[derive(Args, Default)]
pub struct InputArgs {
    /// Set a variable inside; NAME alone passes on its value here
    #[arg(long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// Set the variables in this file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    /// Put this file or folder into /data, the workload's working directory unless it is a container
    #[arg(long, value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// Let a Lua program load C modules from LUA_CPATH
    #[arg(long)]
    pub c_modules: bool,
}

impl InputArgs {
    pub fn is_empty(&self) -> bool {
        self.env.is_empty() && self.env_file.is_empty() && self.file.is_empty()
    }

    pub fn inputs(&self) -> Result<Inputs> {
        let mut inputs =
            Inputs { files: self.file.clone(), c_modules: self.c_modules, ..Inputs::default() };
        for path in &self.env_file {
            let variables = env_file::parse(&read_text(path)?)
                .map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
            inputs.variables.extend(variables);
        }
        for assignment in &self.env {
            let (name, value) = match assignment.split_once('=') {
                Some((name, value)) => (name, value.into()),
                None => {
                    let unset = || {
                        UsageError(format!(
                            "--env {} has no =VALUE, and is not set here",
                            Escaped(assignment)
                        ))
                    };
                    (assignment.as_str(), std::env::var(assignment).ok().with_context(unset)?)
                }
            };
            if name.contains(char::is_whitespace) {
                let name = Escaped(name);
                anyhow::bail!(UsageError(format!(
                    "the name `{name}` has a space; write --env NAME=VALUE"
                )));
            }
            inputs.variables.insert(name.into(), value);
        }
        Ok(inputs)
    }
}

type Parsed<T> = std::result::Result<T, String>;

pub fn kind(text: &str) -> Parsed<Kind> {
    let known = Kind::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    let advice = "the kinds are beam, lua, native, container, keys and tls; an enclave's name follows --name";
    known.ok_or(advice.into())
}

fn platform(text: &str) -> Parsed<Platform> {
    let known = Platform::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    known.ok_or_else(|| format!("enclaves are launched on {}", Platform::names_with(|_| true)))
}

fn tee(text: &str) -> Parsed<Tee> {
    Tee::from_name(text).ok_or("it is tdx or snp".into())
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

fn or_none<T: FromStr>(text: &str) -> std::result::Result<OrNone<T>, T::Err> {
    (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose().map(OrNone)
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
