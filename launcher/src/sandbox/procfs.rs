//! The workload's `/proc`, which shows its own processes and little of the host.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::mount::{self, MountFlags};

use crate::{Error, Result, Step};

/// The entries at the top of `/proc` that stay visible. All others are covered, including any that
/// a later kernel adds.
#[rustfmt::skip]
const SHOWN: &[&str] = &[
    // About the sandbox.
    "1", "self", "thread-self", "mounts", "net", "sysvipc", "locks", "meminfo",
    // Settings and totals of the host, which servers and their monitors read.
    "sys", "cpuinfo", "filesystems", "loadavg", "stat", "uptime", "version", "vmstat",
];
/// Only root may read these. They are covered because the kernel takes the workload for root if the
/// launcher is root.
const ROOT_ONLY: [&str; 5] = [
    "/proc/sys/kernel/cad_pid",
    "/proc/sys/kernel/usermodehelper",
    "/proc/sys/vm/mmap_rnd_bits",
    "/proc/sys/vm/mmap_rnd_compat_bits",
    "/proc/sys/vm/stat_refresh",
];
const READ_ONLY: MountFlags =
    MountFlags::RDONLY.union(MountFlags::NOSUID).union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Mounts `/proc` read-only, since the workload passes the kernel's checks of file ownership if the
/// launcher is root.
pub fn mount(memory: u64, as_root: bool) -> Result<Meminfo> {
    mount::mount("proc", "/proc", "proc", READ_ONLY, None).map_err(|cause| {
        Error::Unusable(format!(
            "cannot mount the workload's /proc: {cause}. The kernel refuses that while parts of the \
             host's /proc are covered: a systemd unit must do without ProtectKernelTunables, \
             ProtectKernelLogs, ProtectHostname and ProcSubset; Docker needs `--security-opt \
             systempaths=unconfined`, and Kubernetes `procMount: Unmasked`"
        ))
    })?;
    let hidden = hidden(as_root).step("list /proc")?;
    cover(&hidden).step("cover parts of /proc")?;
    Meminfo::mount(memory).step("cover /proc/meminfo")
}

fn hidden(as_root: bool) -> io::Result<Vec<PathBuf>> {
    let mut hidden = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if !SHOWN.iter().any(|name| entry.file_name() == *name) && !entry.file_type()?.is_symlink()
        {
            hidden.push(entry.path());
        }
    }
    if as_root {
        hidden.extend(ROOT_ONLY.map(PathBuf::from));
        // These hold physical addresses.
        let processors = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
        hidden.extend(processors.map(|processor| processor.path().join("crash_notes")));
    }
    Ok(hidden)
}

/// Puts a file or a folder that nobody may open over each path that exists.
fn cover(paths: &[PathBuf]) -> io::Result<()> {
    let (file, folder) = ("/tmp/covered", "/tmp/covered.d");
    File::options().write(true).create_new(true).mode(0o000).open(file)?;
    DirBuilder::new().mode(0o000).create(folder)?;
    for path in paths {
        let Ok(found) = fs::metadata(path) else { continue };
        mount::mount_bind(if found.is_dir() { folder } else { file }, path)?;
    }
    fs::remove_file(file).and(fs::remove_dir(folder))
}

/// Stands in for `/proc/meminfo`, so that a server sizes itself by its limit and not by the host.
pub struct Meminfo(pub File);

impl Meminfo {
    fn mount(limit: u64) -> io::Result<Self> {
        let (draft, place) = ("/tmp/meminfo", "/proc/meminfo");
        let meminfo = Self(File::create_new(draft)?);
        meminfo.update(limit, 0)?;
        mount::mount_bind(draft, place)?;
        fs::remove_file(draft)?;
        Ok(meminfo)
    }

    /// The text keeps its length, so it needs no more space, and a reader sees no line cut.
    pub fn update(&self, limit: u64, used: u64) -> io::Result<()> {
        let free = limit.saturating_sub(used);
        let amounts = [("MemTotal:", limit), ("MemFree:", free), ("MemAvailable:", free)];
        let none = ["Buffers:", "Cached:", "SwapCached:", "SwapTotal:", "SwapFree:", "Shmem:"];
        let all = amounts.into_iter().chain(none.map(|name| (name, 0)));
        let lines = all.map(|(name, bytes)| format!("{name:<14}{:>17} kB\n", bytes >> 10));
        self.0.write_all_at(lines.collect::<String>().as_bytes(), 0)
    }
}
