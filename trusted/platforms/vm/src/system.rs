//! Makes a bare kernel into a machine on which an enclave can be launched.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, chroot};

use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::process::{Resource, Rlimit};

use crate::failure::{BAD_KERNEL, BAD_MODULE, Because, BootFailure, NO_MEMORY};
use crate::names_in;

/// The ids of the core and of the workload. Neither is root, and neither can reach the other.
pub const USERS: [u32; 2] = [1001, 1000];
/// The first of a container's ids, which lie above both.
pub const CONTAINER_IDS: u32 = 1 << 16;
const MAX_DESCRIPTORS: u64 = 1 << 20;
const CGROUPS: &str = "/sys/fs/cgroup";

pub fn mount_kernel_folders() -> Result<(), BootFailure> {
    let mount_all = || {
        // A sandbox changes its root with `pivot_root`, which refuses to leave the initial root.
        // So that is covered with a mount of itself.
        fs::create_dir("/new")?;
        mount::mount_bind("/", "/new")?;
        std::env::set_current_dir("/new")?;
        mount::mount_move(".", "/")?;
        chroot(".")?;
        fs::create_dir_all("/tmp")?;
        [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", CGROUPS)]
            .into_iter()
            .try_for_each(|(kind, folder)| mount_kernel_folder(kind, folder))
    };
    mount_all().because(BAD_KERNEL)
}

pub fn mount_kernel_folder(kind: &str, folder: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    Ok(mount::mount(kind, folder, kind, MountFlags::NOSUID | MountFlags::NOEXEC, None)?)
}

/// A kernel that runs out of memory while it unpacks the image boots all the same, and the host
/// chooses the memory. This file is the image's last.
pub fn check_unpacked() -> Result<(), BootFailure> {
    match fs::read("/unpacked").is_ok_and(|it| it == b"all") {
        true => Ok(()),
        false => Err(NO_MEMORY.into()),
    }
}

pub fn prepare() -> Result<(), BootFailure> {
    let prepare = || {
        let most = Some(MAX_DESCRIPTORS);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666))?;
        mount_kernel_folder("fusectl", "/sys/fs/fuse/connections")?;
        // The keeper makes the workload's group.
        let [_, workload] = USERS;
        chown(CGROUPS, Some(workload), None)?;
        chown(format!("{CGROUPS}/cgroup.procs"), Some(workload), None)?;
        fs::create_dir_all("/etc")?;
        fs::write("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
        fs::write("/etc/nsswitch.conf", "hosts: files dns\n")
    };
    prepare().because(BAD_KERNEL)
}

/// Loads the image's modules in the order of their names, and then lets no other be loaded.
pub fn load_modules() -> Result<(), BootFailure> {
    const COMPRESSED: i32 = 4;
    for name in names_in("/modules") {
        let file = File::open(format!("/modules/{name}")).because(BAD_MODULE)?;
        let flags = if name.ends_with(".ko") { 0 } else { COMPRESSED };
        match rustix::system::finit_module(file, c"", flags) {
            // The driver is for other hardware.
            Err(Errno::NODEV) => {}
            loaded => loaded.because(BAD_MODULE)?,
        }
    }
    fs::write("/proc/sys/kernel/modules_disabled", "1").because(BAD_KERNEL)
}

pub(crate) fn kernel_log() -> io::Result<String> {
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    let (mut text, mut record) = (String::new(), [0; 8192]);
    // The log ends with EAGAIN.
    while let Ok(length @ 1..) = log.read(&mut record) {
        text += &String::from_utf8_lossy(&record[..length]);
    }
    Ok(text)
}
