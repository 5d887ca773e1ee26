//! The enclave's whole interface to its launcher.
//!
//! The launcher writes [`Notice`]s to the enclave's standard input. The first connection that it
//! announces carries [`Ask`]s, each answered by one [`Reply`]. Neither side trusts the other.
//!
//! In a VM this is spoken twice: by the core to the VM's init, and by init to the host's launcher.

use std::net::SocketAddr;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::cluster::Roster;
use crate::crypto::{Nonce, Secret, Signed};
use crate::encoding::Bytes;
use crate::evidence::{CpuSvn, Evidence, ReportData};
use crate::fault::Fault;
use crate::identity::Name;
use crate::network::Transport;

/// The most that one `Read`, `Write` or `Replace` carries.
pub const MAX_TRANSFER: usize = 4 << 20;
pub const MAX_CONTROL_MESSAGE: usize = MAX_TRANSFER + 4096;
pub const MAX_SEALED_FILES: usize = 16_384;
/// How long an enclave has to seal its state and exit, once its workload has ended.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

pub fn is_sealed_file_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=64).contains(&name.len()) && name.bytes().all(plain)
}

/// What a VM's init puts before each line that it writes to the serial port.
pub const GUEST_MARK: &str = "donjon-guest: ";
/// The name of the virtio port on which a VM gets its notices.
pub const NOTICE_PORT: &str = "donjon";

#[derive(Debug, Encode, Decode)]
pub enum Notice {
    /// A connection waits. On `process` its descriptor comes with this notice. An enclave that
    /// takes no descriptors dials a port of the host's loopback, and sends the ticket.
    #[n(0)]
    Connection(#[n(0)] Option<DialBack>),
    /// Shut down in good order. The host could as well kill the enclave.
    #[n(1)]
    Stop,
    /// A limit that the host enforces was reached. The enclave should tell its clients, because the
    /// host is about to kill it.
    #[n(2)]
    Abort(#[n(0)] Fault),
    /// Like `Connection`, for the [`Ask::Peer`] with this ticket.
    #[n(3)]
    Dialled(#[n(0)] Option<DialBack>, #[n(1)] u64),
    /// A line for the log about something that the workload's sandbox has refused.
    #[n(4)]
    Refused(#[n(0)] String),
    /// The workload has passed a limit, and its processes are about to be killed. The core stays.
    #[n(5)]
    Exceeded(#[n(0)] Fault),
    /// Sent before any other notice: the enclave is to open its store, and boot no workload. An
    /// image of 0.1.0 exits when it gets this notice.
    #[n(6)]
    CoreAlone,
    /// The first visitor or outbound connection since [`Ask::Route`] has come. It is held back
    /// until the enclave sends [`Ask::Noted`].
    #[n(7)]
    Contact,
}

/// What the workload's network lets through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Traffic {
    #[default]
    #[n(0)]
    Free,
    /// A published port stays open on the host when the workload closes it, and the first contact
    /// with the outside is announced.
    #[n(1)]
    Watched,
    /// As `Watched`, and new visitors wait.
    #[n(2)]
    Held,
}

/// Where an enclave that takes no descriptors picks a connection up.
#[derive(Debug, Encode, Decode)]
pub struct DialBack {
    #[n(0)]
    pub port: u16,
    #[n(1)]
    pub ticket: Nonce,
}

#[derive(Debug, Encode, Decode)]
pub enum Ask {
    /// Evidence that carries this data. A host's is simulated, so on hardware it is never asked.
    #[n(0)]
    Evidence(#[cbor(n(0), with = "minicbor::bytes")] ReportData),
    /// A sealing key. A host's is simulated, so on hardware it is never asked.
    #[n(1)]
    SealingKey,
    /// The loopback port of a name server. Its answers are as trustworthy as any DNS.
    #[n(2)]
    Resolver,
    /// Makes the socket that comes with this message listen, if its port is allowed.
    #[n(3)]
    Listen {
        #[n(0)]
        backlog: i32,
    },
    /// The names in the sealed folder. Any may be left out or made up.
    #[n(4)]
    List,
    /// The bytes may be anything, and are authenticated before use.
    #[n(5)]
    Read {
        #[n(0)]
        file: String,
        #[n(1)]
        offset: u64,
        #[n(2)]
        length: u32,
    },
    /// The host may claim a write that it did not make. That is a rollback.
    #[n(6)]
    Write {
        #[n(0)]
        file: String,
        #[n(1)]
        offset: u64,
        #[n(2)]
        bytes: Bytes,
        #[n(3)]
        sync: bool,
    },
    /// Cuts or creates a file, and syncs it.
    #[n(7)]
    Truncate {
        #[n(0)]
        file: String,
        #[n(1)]
        length: u64,
    },
    /// Replaces a whole file at once, and syncs the folder.
    #[n(8)]
    Replace {
        #[n(0)]
        file: String,
        #[n(1)]
        bytes: Bytes,
    },
    #[n(9)]
    Remove {
        #[n(0)]
        file: String,
    },
    /// Reports the enclave's phase. The launcher shows it in `ps`, and decides by it what to do
    /// after an exit.
    #[n(10)]
    Report(#[n(0)] Phase),
    /// Connects to a member of the cluster. [`Notice::Dialled`] follows, or may not.
    #[n(11)]
    Peer {
        #[n(0)]
        roster: Signed<Roster>,
        #[n(1)]
        member: Name,
        #[n(2)]
        ticket: u64,
    },
    /// Connects to the coordinator, whose addresses are measured. They are tried in turn, beginning
    /// at this number. [`Notice::Dialled`] follows, or may not.
    #[n(12)]
    Coordinator(#[n(0)] u64),
    /// Binds the socket that comes with this message, if the port is allowed. The launcher binds
    /// because it may have the right to use low ports, which no enclave has.
    #[n(20)]
    Bind(#[n(0)] SocketAddr),
    /// Connects to a UNIX socket, if its path is allowed. The connection comes with the reply,
    /// and may lead anywhere.
    #[n(21)]
    Dial(#[n(0)] String),
    /// Connects the socket that comes with this message, if the address is allowed. The connection
    /// may lead anywhere.
    #[n(40)]
    Connect(#[n(0)] SocketAddr),
    /// Asks for a stream socket to the first process of the workload's sandbox. The socket comes
    /// with the reply.
    #[n(22)]
    Sandbox,
    /// Asks for the FUSE connection of the workload's `/data`, which comes with the reply. A run
    /// has no such connection.
    #[n(23)]
    Volume,
    /// Tells the id that the workload's main process has in its sandbox, or that it has ended.
    #[n(24)]
    Workload(#[n(0)] Option<u32>),
    /// Asks how many more bytes the sealed folder may take.
    #[n(25)]
    Space,
    /// Asks for a descriptor of a file in the sealed folder, which comes with the reply. Writes
    /// through the descriptor escape the quota, so a launcher lends one only if its own user has
    /// packed the bundle.
    #[n(26)]
    Lend {
        #[n(0)]
        file: String,
    },
    /// Sets what the workload's network lets through. A pipe comes with the reply. The launcher
    /// closes the pipe once the setting is in effect, and the workload has accepted the visitors
    /// that were let through earlier.
    #[n(27)]
    Route(#[n(0)] Traffic),
    /// Answers [`Notice::Contact`].
    #[n(28)]
    Noted,
    /// Announces an exit, so that the launcher kills the process if the exit hangs. Under Gramine,
    /// an exit can wait for ever on a thread that was just entering a read.
    #[n(29)]
    Exiting,
    /// Sent just before an exit. It tells why some changes were not sealed, or that the workload
    /// had to be killed.
    #[n(50)]
    Unsaved(#[n(0)] Fault),
    /// Asks a VM's init for the sealing key of earlier firmware.
    #[n(60)]
    EarlierKey(#[n(0)] CpuSvn),
    /// Opens a port of the host's, if it is allowed, and leads it to the same port of the VM.
    #[n(61)]
    Publish(#[n(0)] Transport, #[n(1)] SocketAddr),
    #[n(62)]
    Unpublish(#[n(0)] Transport, #[n(1)] SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Phase {
    #[n(0)]
    Starting,
    #[n(1)]
    Locked,
    #[n(2)]
    Running,
    /// The sealed state cannot be used.
    #[n(3)]
    Damaged,
    /// About to exit, and to be started again at once.
    #[n(4)]
    Restarting,
    /// About to exit, and not to be started again.
    #[n(5)]
    Stopped,
    /// It has no sealed state, and waits for its owner to make or restore one.
    #[n(6)]
    Empty,
    /// Its workload has ended several times in a row, each time soon after its start.
    #[n(7)]
    CrashLoop,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Locked => "locked",
            Self::Running => "running",
            Self::Damaged => "damaged",
            Self::Restarting => "restarting",
            Self::Stopped => "stopped",
            Self::Empty => "empty",
            Self::CrashLoop => "crash-looping",
        }
    }
}

#[derive(Debug, Encode, Decode)]
pub enum Reply {
    #[n(0)]
    Done,
    #[n(1)]
    Failed {
        #[n(0)]
        errno: i32,
    },
    #[n(2)]
    Evidence(#[n(0)] Evidence),
    #[n(3)]
    Key(#[n(0)] Secret),
    #[n(4)]
    Port(#[n(0)] Option<u16>),
    #[n(5)]
    Names(#[n(0)] Vec<String>),
    #[n(6)]
    Bytes(#[n(0)] Bytes),
    #[n(7)]
    Space(#[n(0)] u64),
    /// A sealing key, with the version of the firmware that it is for.
    #[n(8)]
    VersionedKey(#[n(0)] Secret, #[n(1)] CpuSvn),
    /// A sealing key that is lost when the VM ends.
    #[n(9)]
    KeyOfBoot(#[n(0)] Secret),
}
