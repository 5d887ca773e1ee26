//! The commands and their arguments.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::grant::Permit;
use donjon_protocol::identity::{Kind, Name};

use crate::commands::{key, node, state, system};
use crate::options::{self, Give, Launch, Remote, Trusting};

/// Runs Erlang releases, Lua scripts, native libraries and private keys in an attested enclave.
#[derive(Parser)]
#[command(
    name = "donjon",
    version,
    after_help = "\
State is kept under DONJON_HOME. Exit status: 0 done, 1 failed, 2 wrong usage, \
3 refused by attestation or a grant; `run` passes on the workload's own."
)]
pub struct Cli {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program in a fresh enclave
    Run(Run),
    /// Start a named enclave, or resume it
    Start {
        #[command(flatten)]
        enclave: New,
        #[command(flatten)]
        remote: Remote,
        /// Also take sessions at this address
        #[arg(long, value_name = "ADDR", conflicts_with = "on")]
        listen: Option<String>,
    },
    /// Load code or a configuration into an enclave, or restart it into a release
    Deploy {
        name: Name,
        #[command(flatten)]
        give: Give,
        /// .erl or .beam files, a release's .tar.gz, a .lua, a .so, or a tls enclave's .toml
        #[arg(value_name = "FILE", required_unless_present_any = ["env", "env_file", "file"])]
        code: Vec<PathBuf>,
    },
    /// Call a function, and print its result as JSON
    Call(Call),
    /// Make, import and use private keys that stay inside an enclave
    Key(key::Arguments),
    /// Set up a key store for this machine's servers
    System(system::Arguments),
    /// Forward calls from Erlang nodes to an enclave, as a hidden node
    Node(node::Arguments),
    /// Seal, restore, export or import the globals of a lua enclave
    State(state::Arguments),
    /// Print a tls enclave's counters, for Prometheus
    Metrics { name: Name },
    /// Open an Erlang shell in a beam enclave
    Shell { name: Name },
    /// Add a running enclave to the cluster of another
    Join {
        name: Name,
        #[arg(value_name = "HOST:PORT|NAME")]
        member: String,
    },
    /// List the members of an enclave's cluster
    Cluster { name: Name },
    /// Catch up the members of an enclave's cluster that have missed a change
    Sync { name: Name },
    /// Shut an enclave out of its cluster
    Expel { name: Name },
    /// List enclaves
    Ps,
    /// Print what an enclave's workload has printed
    Logs {
        name: Name,
        /// Keep printing, across restarts
        #[arg(long, short)]
        follow: bool,
        /// Print the last erl_crash.dump instead
        #[arg(long, conflicts_with = "follow")]
        crash: bool,
    },
    /// Stop an enclave, and keep its state
    Stop { name: Name },
    /// Stop an enclave, and delete its state
    Rm {
        name: Name,
        /// Only forget a remote enclave here, without asking its host
        #[arg(long)]
        forget: bool,
    },
    /// Move an enclave to this Donjon, or to another runtime, limits, ports or server
    Upgrade {
        name: Name,
        #[command(flatten)]
        launch: Launch,
        #[command(flatten)]
        remote: Remote,
        /// Write the new bundle here, for a host that uses `donjon launch`
        #[arg(long, value_name = "BUNDLE", conflicts_with = "on")]
        out: Option<PathBuf>,
    },
    /// Attest a locked enclave, and give it the key to its state
    Unlock {
        name: Name,
        /// Accept state that is older than the last seen, such as a backup
        #[arg(long)]
        restore: bool,
    },
    /// Read and check an enclave's audit log
    Audit {
        name: Name,
        /// Also save it, for `donjon verify`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Say what this machine has and lacks for each platform
    Doctor,
    /// Print the owner's public key
    Whoami {
        /// Print this host's key instead
        #[arg(long)]
        host: bool,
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
    Pack {
        #[command(flatten)]
        enclave: New,
        #[arg(long, value_name = "BUNDLE")]
        out: PathBuf,
    },
    /// Print a bundle's measurement
    Measure { bundle: PathBuf },
    /// Host one bundle, in the foreground
    Launch {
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
    /// Attest an enclave on another host, and remember its address
    Connect {
        name: Name,
        /// Or the absolute path of a socket
        #[arg(value_name = "HOST:PORT", value_parser = options::address_or_socket)]
        address: String,
        #[command(flatten)]
        trust: Trusting,
        /// Connect as a caller, with this token from `donjon grant`
        #[arg(long, value_name = "FILE")]
        token: Option<PathBuf>,
    },
    /// Let a caller in, and write its token
    Grant {
        name: Name,
        /// A name for the caller, or its key from `donjon whoami`
        caller: String,
        /// call:FUNCTION, sign:LABEL, decrypt:LABEL, generate:LABEL, import:LABEL, manage:LABEL, logs:* or audit:*, where * matches anything
        #[arg(long, value_name = "OPERATION:PATTERN", required = true, num_args = 1..)]
        allow: Vec<Permit>,
        #[arg(long, value_name = "TOKEN")]
        out: PathBuf,
    },
    /// List an enclave's callers
    Grants { name: Name },
    /// Shut a caller out at once
    Revoke { name: Name, caller: String },
    /// Save an enclave's evidence
    Attest {
        name: Name,
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Check a receipt, saved evidence, an audit log, or an SGX, TDX or SEV-SNP quote
    Verify(Verify),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// The process behind a local `start`
    #[command(hide = true)]
    Reside {
        name: Name,
        #[arg(long)]
        listen: Option<String>,
    },
}

#[derive(Args)]
pub struct New {
    /// beam, lua, native, keys or tls
    #[arg(value_parser = options::kind)]
    pub kind: Kind,
    #[arg(long)]
    pub name: Name,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub launch: Launch,
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub give: Give,
    /// Save a signed receipt here
    #[arg(long, value_name = "OUT")]
    pub receipt: Option<PathBuf>,
    /// Bring this file back from the working directory when the program has ended
    #[arg(long, value_name = "FILE")]
    pub fetch: Vec<String>,
    /// A .erl or .beam with main/1, an escript, a release's .tar.gz, a .lua, or a .so with main; then its arguments
    #[arg(value_name = "FILE [ARG]", required = true, trailing_var_arg = true)]
    pub program: Vec<String>,
}

#[derive(Args)]
pub struct Call {
    /// Save a signed receipt here
    #[arg(long, value_name = "OUT")]
    pub receipt: Option<PathBuf>,
    /// Tag atoms and tuples in the result, rather than print them as strings and arrays
    #[arg(long)]
    pub exact: bool,
    pub name: Name,
    /// MODULE:FUNCTION in a beam enclave; a name in a lua or native one
    pub function: String,
    /// One for each argument; - reads one from standard input
    #[arg(value_name = "JSON", allow_negative_numbers = true)]
    pub arguments: Vec<String>,
}

#[derive(Args)]
pub struct Serve {
    #[arg(long, value_name = "ADDR")]
    pub listen: String,
    /// Lines from `donjon whoami`; changes count at once
    #[arg(long, value_name = "FILE")]
    pub users: PathBuf,
    /// Enclaves that each user may run at once
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub max_enclaves: usize,
    /// The sum of the memory limits of each user's enclaves
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = options::size)]
    pub max_memory: u64,
    /// Each user's sealed state and bundles
    #[arg(long, value_name = "SIZE", default_value = "10G", value_parser = options::size)]
    pub max_disk: u64,
    /// The length of one run
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = options::duration)]
    pub max_time: Duration,
    /// Ports that enclaves may ask to listen on
    #[arg(long, value_name = "PORT[-PORT]", value_delimiter = ',', value_parser = options::ports)]
    pub allow_listen: Vec<RangeInclusive<u16>>,
    /// Ports that enclaves may ask to connect to, on any address
    #[arg(long, value_name = "PORT[-PORT]", value_delimiter = ',', value_parser = options::ports)]
    pub allow_connect: Vec<RangeInclusive<u16>>,
    /// A UNIX socket that any enclave may ask to be connected to
    #[arg(long, value_name = "PATH", value_parser = options::socket)]
    pub allow_socket: Vec<String>,
    /// Serve Prometheus metrics at this address
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
}

#[derive(Args)]
pub struct Verify {
    /// A receipt, saved evidence, a quote, or the https:// URL of a site
    #[arg(value_name = "FILE")]
    pub document: PathBuf,
    /// What to accept, in TOML
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Accept simulated evidence from this host, as well as from this machine
    #[arg(long, value_name = "HOSTKEY")]
    pub trust_simulated: Option<PublicKey>,
    /// A file or folder, in place of the vendor's service
    #[arg(long, value_name = "PATH")]
    pub collateral: Option<PathBuf>,
    /// Judge as of this time
    #[arg(long, value_name = "RFC3339")]
    pub at: Option<jiff::Timestamp>,
    #[command(flatten)]
    pub claimed: Claimed,
}

#[derive(Args)]
#[command(next_help_heading = "What a receipt must be for")]
pub struct Claimed {
    /// The program, or each file that was deployed
    #[arg(long, value_name = "FILE")]
    pub code: Vec<PathBuf>,
    /// The function of a call
    #[arg(long, value_name = "MODULE:FUNCTION")]
    pub function: Option<String>,
    /// Each argument in turn: JSON for a call, text for a run
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub arg: Vec<String>,
    /// A run's standard input
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// A run's standard output, or what a call printed
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// A run's standard error
    #[arg(long, value_name = "FILE")]
    pub errors: Option<PathBuf>,
    /// Each file that a run has sent back
    #[arg(long, value_name = "FILE")]
    pub fetched: Vec<PathBuf>,
    #[command(flatten)]
    pub give: Give,
}
