//! The init of a confidential VM. It is measured with the kernel and the [bundle]'s index.
//!
//! Init is the core's launcher, and starts it with the same code as a host does on `process`. It
//! alone can ask the hardware for evidence and keys. It never sees a workload or a store's key.
//!
//! | the VM was started by | sessions come through | sealed state is in |
//! |---|---|---|
//! | a launcher, which gives it a virtio port for notices | the launcher | the launcher's folder |
//! | anything else, such as a cloud | a port | a [raw disk](disk) |
//!
//! The host chooses between the two, and is trusted in neither.

pub mod attester;
pub mod bundle;
mod clock;
pub mod disk;
mod enclave;
mod failure;
mod hosted;
pub mod network;
mod publishing;
mod standalone;
mod system;

use std::time::Duration;

use donjon_protocol::identity::Identity;
use rustix::system::RebootCommand;

use self::attester::GuestAttester;
use self::failure::{Because, BootFailure};

pub fn run() -> ! {
    // The kernel reboots in silence when init ends.
    std::panic::set_hook(Box::new(failure::announce_panic));
    let mounted = system::mount_kernel_folders();
    let notices = mounted.as_ref().ok().and_then(|()| hosted::notice_port());
    let has_launcher = notices.is_some();
    let served = mounted.and_then(|()| {
        let (identity, attester) = (read_identity()?, prepare()?);
        let lease = network::configure()?;
        match notices {
            Some(notices) => hosted::serve(identity, attester, notices, &lease),
            None => standalone::serve(identity, attester),
        }
    });
    served.unwrap_or_else(BootFailure::announce);
    // A cloud would boot the VM again and again, and the words would scroll away.
    while !has_launcher || rustix::system::reboot(RebootCommand::Restart).is_err() {
        std::thread::sleep(Duration::MAX);
    }
    unreachable!("a reboot that succeeds does not return")
}

fn read_identity() -> Result<Identity, BootFailure> {
    system::check_unpacked()?;
    let text = std::fs::read_to_string("/identity").because(failure::BAD_IMAGE)?;
    Identity::from_hex(&text).map_err(|_| failure::BAD_IMAGE.into())
}

fn prepare() -> Result<GuestAttester, BootFailure> {
    clock::correct()?;
    system::prepare()?;
    system::load_modules()?;
    GuestAttester::detect()
}

fn is_tdx_guest() -> bool {
    attribute("/proc/cpuinfo").split_whitespace().any(|it| it == "tdx_guest")
}

/// Looks again and again, for something that the kernel does in the background.
fn poll_for<T>(patience: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = std::time::Instant::now() + patience;
    loop {
        match look() {
            None if std::time::Instant::now() < deadline => std::thread::sleep(patience / 100),
            found => return found,
        }
    }
}

/// The names in a folder of the kernel's, in order. A folder that is missing has none.
fn names_in(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.sort();
    names
}

/// One line of sysfs, or nothing.
fn attribute(path: impl AsRef<std::path::Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}
