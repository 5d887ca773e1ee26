//! The commands. The comments here are their help, and their man pages.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use donjon_protocol::grant::Permit;
use donjon_protocol::identity::Name;

use crate::commands::call::CallArgs;
use crate::commands::coordinator::CoordinatorArgs;
use crate::commands::hosting::{Reside, Serve};
use crate::commands::lifecycle::{Consent, NewEnclave};
use crate::commands::run::RunArgs;
use crate::commands::verify::Verify;
use crate::commands::{backup, deploy, key, lifecycle, logs, node, state, system};
use crate::options::{self, HostArgs, TrustArgs};

/// Runs Erlang releases, containers, Lua scripts, native libraries and private keys in an attested enclave.
#[derive(Parser)]
#[command(
    name = "donjon",
    version,
    after_help = "\
State is kept under DONJON_HOME, by default ~/.local/state/donjon. \
        The package has the manual in /usr/share/doc/donjon.\n\n\
        Exit status: 0 done, 1 failed, 2 wrong usage, \
3 refused by attestation, a grant or the check of sealed state; `run` passes on the workload's own."
)]
pub struct Cli {
    /// Print lists and reports as JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: CliCommand,
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Run a program in a fresh enclave
    ///
    /// The program is sent only once the enclave's evidence has been verified. Its standard streams
    /// and its exit status pass through, and nothing of it is kept.
    Run(RunArgs),
    /// Start a named enclave, or resume it
    ///
    /// It returns once the enclave is attested and ready. The enclave keeps sealed state, and is
    /// started again if it crashes. To change the options of one that exists, use `donjon upgrade`.
    Start {
        #[command(flatten)]
        enclave: NewEnclave,
        #[command(flatten)]
        remote: HostArgs,
        /// Also let owners and callers in at HOST:PORT, or at the absolute path of a socket
        #[arg(long, value_name = "ADDR", conflicts_with = "on")]
        listen: Option<String>,
    },
    /// Load code or a configuration into an enclave, or restart it into a release
    ///
    /// Variables and files carry over. It succeeds only once a release is up; otherwise the one
    /// before comes back.
    Deploy {
        /// The enclave
        name: Name,
        #[command(flatten)]
        changes: deploy::ChangeArgs,
        /// .erl or .beam files, a release's .tar.gz, a container image, a .lua, a .so, or a tls enclave's .toml
        #[arg(value_name = "FILE", required_unless_present_any = ["env", "env_file", "file", "unset", "before", "command"])]
        code: Vec<PathBuf>,
        /// After a container image, what it runs in place of its CMD; otherwise more files
        #[arg(value_name = "ARG", last = true)]
        command: Vec<String>,
    },
    /// Go back to the previous release and its variables
    ///
    /// Grants, keys and the audit log stay as they are. A second rollback undoes the first.
    Rollback {
        /// The enclave
        name: Name,
        /// Also go back to the data as it was when that release was replaced
        #[arg(long)]
        with_data: bool,
        /// Do so without asking
        #[arg(long, short)]
        force: bool,
    },
    /// Stop an enclave's workload in good order, and start it again
    Restart {
        /// The enclave
        name: Name,
    },
    /// Run a program beside an enclave's workload
    ///
    /// It gets the workload's variables, and starts in /data. The release's own bin/ is on its PATH.
    /// Its standard streams and its exit status pass through, with a terminal if you are at one.
    Exec {
        /// The enclave
        name: Name,
        /// The program, and its arguments
        #[arg(value_name = "PROGRAM [ARG]", required = true, trailing_var_arg = true)]
        program: Vec<String>,
        /// As for Docker; the input is always passed on
        #[arg(short, hide = true)]
        interactive: bool,
        /// As for Docker; there is a terminal whenever you are at one
        #[arg(short, hide = true)]
        tty: bool,
    },
    /// Copy a file or a folder into an enclave, or out of it
    ///
    /// One of the two is NAME:PATH, where a relative PATH is in /data. Nothing takes its place until
    /// all has arrived.
    Cp {
        /// PATH or NAME:PATH
        source: PathBuf,
        /// The same; a folder that is there takes the copy in
        target: PathBuf,
        /// As for cp; a folder is always copied whole
        #[arg(short, hide = true)]
        recursive: bool,
    },
    /// Call a function, and print its result as JSON
    Call(CallArgs),
    /// Make, import and use private keys that stay inside an enclave
    Key(key::KeyArgs),
    /// Set up a key store for this machine's servers
    System(system::SystemArgs),
    /// Forward calls from Erlang nodes to an enclave, as a hidden node
    Node(node::NodeArgs),
    /// Seal, restore, export or import the globals of a lua enclave
    State(state::StateArgs),
    /// Print an enclave's figures, for Prometheus
    Metrics {
        /// The enclave
        name: Name,
    },
    /// Open an Erlang shell in a beam enclave, or IEx in an Elixir release
    Shell {
        /// The enclave
        name: Name,
        /// The Erlang shell, in an Elixir release too
        #[arg(long)]
        erlang: bool,
    },
    /// Add a running enclave to the cluster of another
    Join {
        /// The enclave
        name: Name,
        /// One of your own enclaves, which is in that cluster or founds it
        #[arg(value_name = "HOST:PORT|NAME")]
        member: String,
    },
    /// List the members of an enclave's cluster
    Cluster {
        /// The enclave
        name: Name,
    },
    /// Catch up the members of an enclave's cluster that have missed a change
    Sync {
        /// The enclave
        name: Name,
    },
    /// Shut an enclave out of its cluster
    Expel {
        /// The enclave
        name: Name,
    },
    /// List enclaves
    ///
    /// The states are packed, starting, running, restarting, crash-looping, stopped, unreachable, locked (until
    /// `donjon unlock`), damaged (its sealed state does not open), empty (it has none), refused (its
    /// host turns you away) and unknown (a notice says why). They are the host's word, and prove nothing.
    Ps,
    /// Show an enclave's release, health, use of its host, ports and variables
    Status {
        /// The enclave
        name: Name,
    },
    /// Print what an enclave's workload has printed
    ///
    /// If the enclave is stopped, its core is booted alone for this.
    Logs(logs::LogsArgs),
    /// Stop an enclave, and keep its state
    Stop {
        /// The enclave
        name: Name,
    },
    /// Stop an enclave, and delete its state
    ///
    /// Its keys, code and data go for good. A member of a cluster is expelled first, and the
    /// command fails if another member has missed that.
    Rm {
        /// The enclave
        name: Name,
        /// Only forget a remote enclave here, without asking its host
        #[arg(long)]
        forget: bool,
        /// Destroy the private keys that it holds without asking
        #[arg(long, short)]
        force: bool,
    },
    /// Move an enclave to this Donjon, or to another runtime, limits, ports or server
    ///
    /// The new enclave is attested, and then given the key to the state of the old. Options that
    /// are left out stay as they are.
    Upgrade(lifecycle::Upgrade),
    /// Save all of an enclave in one encrypted file
    ///
    /// The copy is of one moment, and the workload goes on meanwhile. Only the owner's key opens it.
    Backup(backup::Backup),
    /// Bring an enclave back from a backup, on any host
    ///
    /// It needs only that file and the owner's key. It lists the grants that it would revive, and asks.
    Restore(backup::RestoreArgs),
    /// Attest a locked enclave, and give it the key to its state
    Unlock {
        /// The enclave
        name: Name,
        #[command(flatten)]
        consent: Consent,
    },
    /// Read and check an enclave's audit log
    Audit {
        /// The enclave
        name: Name,
        /// Also save it, for `donjon verify`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Say what this machine has and lacks for each platform
    Doctor {
        /// Judge for this user alone [default: you; for root, also the units' user and sudo's]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// Print the owner's public key
    Whoami {
        /// Print this host's key instead
        #[arg(long)]
        host: bool,
        /// Print the key of the coordinator that runs here instead
        #[arg(long, conflicts_with = "host")]
        coordinator: bool,
    },
    /// Set, change or remove the passphrase of the owner's key
    Passphrase {
        /// Read the new one from this file's first line
        #[arg(long, value_name = "FILE")]
        new: Option<PathBuf>,
        /// Leave the key without one
        #[arg(long, conflicts_with = "new")]
        remove: bool,
    },
    /// Make a bundle for a host, and remember what to expect of it
    ///
    /// A bundle holds no secret. Its host starts it with `donjon launch`, and you then attest it
    /// with `donjon connect`.
    Pack {
        #[command(flatten)]
        enclave: NewEnclave,
        /// Where to write it
        #[arg(long, value_name = "BUNDLE", required_unless_present = "disk_image")]
        out: Option<PathBuf>,
        /// With vm: write a raw disk that boots it, for a cloud
        #[arg(long, value_name = "FILE")]
        disk_image: Option<PathBuf>,
    },
    /// Print a bundle's measurement
    Measure {
        /// From `donjon pack`
        bundle: PathBuf,
    },
    /// Host one bundle from `donjon pack`, in the foreground
    Launch {
        /// From `donjon pack`, or `donjon upgrade --out`
        bundle: PathBuf,
        /// HOST:PORT, or the absolute path of a socket for all users of this machine
        #[arg(long, value_name = "ADDR")]
        listen: String,
        /// A UNIX socket that the bundle may ask to be connected to
        #[arg(long, value_name = "PATH", value_parser = options::socket)]
        allow_socket: Vec<String>,
    },
    /// Host the enclaves of many owners, in the foreground
    Serve(Serve),
    /// Unlock enrolled enclaves at boot, and keep them from being rolled back, in the foreground
    ///
    /// Run it on a machine that their owners trust. `--coordinator` enrols an enclave.
    Coordinator(CoordinatorArgs),
    /// Attest an enclave on another host, and remember its address
    Connect {
        /// The enclave
        name: Name,
        /// Where its host listens; or the absolute path of a socket
        #[arg(value_name = "HOST:PORT", value_parser = options::address_or_socket)]
        address: String,
        #[command(flatten)]
        trust: TrustArgs,
        /// Connect as a caller, with this token from `donjon grant`
        #[arg(long, value_name = "FILE")]
        token: Option<PathBuf>,
    },
    /// Let a caller in, and write its token
    ///
    /// Whoever holds the token of a named caller can do all that it allows, until `donjon revoke`.
    Grant {
        /// The enclave
        name: Name,
        /// A name for the caller, or its key from `donjon whoami`
        caller: String,
        /// What it may do: call:FUNCTION, sign:LABEL, decrypt:LABEL, generate:LABEL, import:LABEL, manage:LABEL, logs:* or audit:*, where * matches anything
        #[arg(long, value_name = "OPERATION:PATTERN", required = true, num_args = 1..)]
        allow: Vec<Permit>,
        /// Where to write the token
        #[arg(long, value_name = "TOKEN")]
        out: PathBuf,
    },
    /// List an enclave's callers
    Grants {
        /// The enclave
        name: Name,
    },
    /// Shut a caller out at once
    Revoke {
        /// The enclave
        name: Name,
        /// As it was given to `donjon grant`
        caller: String,
    },
    /// Save an enclave's evidence
    Attest {
        /// The enclave
        name: Name,
        /// Where to write it, for `donjon verify`
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Check a receipt, saved evidence, an audit log, or an SGX, TDX or SEV-SNP quote
    Verify(Verify),
    /// Print a shell's completions for this command
    Completions {
        /// The shell that will read them
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// The process behind a local `start`
    #[command(hide = true)]
    Reside(Reside),
}
