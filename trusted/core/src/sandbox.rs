//! What the core asks of an image whose workload runs in processes of its own.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::net::UnixStream;

use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::exec::Exec;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Direct;
use donjon_store::Store;
use minicbor::{Decode, Encode};

/// The place where a workload runs apart from the core.
pub trait WorkloadSandbox: Sync {
    /// Serves `/data` from the store. It is called once, before the first boot.
    fn mount(&self, store: &'static Store) -> Result<(), Fault>;

    /// Returns once every change to `/data` is on the host's disk.
    fn sync(&self) -> Result<(), Fault>;

    /// Writes what makes `/data` quick to open at the next start. The workload has ended.
    fn checkpoint(&self);

    /// Why changes to `/data` are not being stored, for as long as that lasts.
    fn failure(&self) -> Option<Fault>;

    /// Puts a deployment's file into `/data`, unless something of the workload's has its name.
    /// Only such a clash gives a fault of the kind `Taken`.
    fn provide(&self, name: &str, bytes: Vec<u8>, is_executable: bool) -> Result<(), Fault>;

    /// Removes a file that `provide` has put there.
    fn withdraw(&self, name: &str);

    /// Whether the workload finds anything at this path.
    fn exists(&self, path: &str) -> bool;

    /// Reads the file that the workload finds at this path.
    fn open(&self, path: String) -> Option<Box<dyn Read + '_>>;

    fn snapshots(&self) -> &dyn Snapshots;

    /// Starts a program beside the workload. The socket carries the messages of a session.
    fn exec(&self, exec: Exec, variables: BTreeMap<String, String>) -> Result<UnixStream, Fault>;

    /// Asks the workload to end, and kills it if it takes too long. Returns when it has ended, with
    /// whether it did so in time.
    fn stop(&self, why: Fault) -> bool;

    /// Ends the workload at once. Until `clear`, each request to it fails with `why`.
    fn kill(&self, why: Fault);

    /// Returns when the workload has ended, with the reason.
    fn wait(&self) -> Fault;

    /// Removes all that the ended workload has left, except its own files in `/data`.
    fn clear(&self) -> Result<(), Fault>;
}

/// The snapshots of `/data`.
pub trait Snapshots {
    fn list(&self) -> Vec<u32>;

    /// The snapshot is on the host's disk when this returns.
    fn take(&self) -> Result<u32, Fault>;

    /// Returns the folder to a snapshot. Later snapshots are kept if there is room for them.
    fn revert(&self, id: u32) -> Result<(), Fault>;

    fn remove(&self, id: u32) -> Result<(), Fault>;

    /// The `expendable` snapshots may be removed when the disk is full. The workload can read the
    /// snapshot `set_aside`.
    fn arrange(&self, expendable: Vec<u32>, set_aside: Option<u32>);
}

/// A workload's process that takes calls straight from local callers.
pub trait DirectCalls: Sync {
    fn admit(&self, admission: Admission, socket: UnixStream) -> Result<(), Fault>;

    /// Returns once these connections are closed, and all calls so far have been counted.
    fn settle(&self, closed: Vec<u64>);
}

/// What the workload's process needs to serve one direct connection.
#[derive(Encode, Decode)]
pub struct Admission {
    #[n(0)]
    pub id: u64,
    /// The key of the grant. Connections under one grant share an allowance.
    #[n(1)]
    pub caller: PublicKey,
    /// The key that the other end must prove, and the one to prove to it.
    #[n(2)]
    pub keys: (PublicKey, Secret),
    #[n(3)]
    pub direct: Direct,
}
