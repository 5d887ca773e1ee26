//! Counts what a sandbox uses, from its own `/proc`. Nothing that is read here touches `/data`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::Signal;

/// The tables of System V IPC, and how many bytes each unit of these columns holds in the kernel.
const IPC_TABLES: [(&str, &[(&str, u64)]); 3] = [
    ("/proc/sysvipc/shm", &[("rss", 1)]),
    ("/proc/sysvipc/msg", &[("cbytes", 1), ("qnum", 64)]),
    ("/proc/sysvipc/sem", &[("nsems", 64)]),
];
/// The kernel reads a process's proportional share of memory under a lock, which a hostile process
/// can hold.
const SHARES_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct SandboxUsage {
    /// In bytes.
    pub memory: u64,
    /// Processes and threads.
    pub tasks: u64,
}

pub struct Meter {
    proc: Arc<OwnedFd>,
    ipc_tables: [File; 3],
}

impl Meter {
    /// For init to open, since a table of IPC is about the namespace of whoever opened it.
    pub fn open_sources() -> io::Result<[OwnedFd; 4]> {
        let [shared, queues, semaphores] = IPC_TABLES.map(|(path, _)| {
            // A kernel may be built without System V IPC.
            File::open(path).or_else(|_| File::open("/dev/null")).map(OwnedFd::from)
        });
        Ok([File::open("/proc")?.into(), shared?, queues?, semaphores?])
    }

    pub fn new([proc, ipc_tables @ ..]: [OwnedFd; 4]) -> Self {
        Self { proc: proc.into(), ipc_tables: ipc_tables.map(File::from) }
    }

    /// First counts a shared page once for each process that has it, which is quick. Only if that
    /// sum is over `limit` is each process counted with its proportional share.
    pub fn measure(&self, limit: u64) -> io::Result<SandboxUsage> {
        let [segments, queues, semaphores] =
            [0, 1, 2].map(|index| ipc_bytes(&self.ipc_tables[index], IPC_TABLES[index].1));
        let (segments, mut hidden) = (segments?, queues? + semaphores?);
        let (mut tasks, mut resident, mut processes) = (0, 0, Vec::new());
        for id in ids_in(&self.proc, ".")? {
            let Some((folder, status)) = live_thread(&self.proc, id)? else { continue };
            tasks += field(&status, "Threads:").unwrap_or(1);
            hidden += kilobytes(&status, "VmPTE:");
            let swapped = kilobytes(&status, "VmSwap:");
            let size = kilobytes(&status, "VmRSS:") + swapped;
            resident += size;
            processes.push((folder, size));
        }
        let mut mapped = resident + segments;
        if mapped + hidden > limit {
            mapped = self.shares(processes, segments).unwrap_or(mapped);
        }
        Ok(SandboxUsage { memory: mapped + hidden, tasks })
    }

    fn shares(&self, processes: Vec<(String, u64)>, segments: u64) -> Option<u64> {
        let (proc, (sender, sum)) = (self.proc.clone(), mpsc::channel());
        let counting = crate::spawn("shares", move || {
            let (mut all, mut shared_memory) = (0, 0);
            for (folder, size) in processes {
                match read(&proc, &format!("{folder}/smaps_rollup")) {
                    Ok(Some(rollup)) => {
                        all += kilobytes(&rollup, "Pss:") + kilobytes(&rollup, "SwapPss:");
                        shared_memory += kilobytes(&rollup, "Pss_Shmem:");
                    }
                    // One thread of it may have ended, and not the process.
                    Ok(None) if !folder.contains('/') && has_ended(&proc, &folder) => {}
                    _ => all += size,
                }
            }
            // A segment that is attached has been counted already.
            let _ = sender.send(all + segments.saturating_sub(shared_memory));
        });
        counting.ok().and_then(|()| sum.recv_timeout(SHARES_TIMEOUT).ok())
    }

    pub fn kill_all_but_init(&self) -> io::Result<()> {
        for id in ids_in(&self.proc, ".")?.into_iter().filter(|id| *id != 1) {
            // The folder of a process serves as its pidfd. Either step fails if it has ended.
            let _ = open(&self.proc, &id.to_string())
                .and_then(|process| rustix::process::pidfd_send_signal(process, Signal::KILL));
        }
        Ok(())
    }
}

/// The folder and the status of a thread that shows the process's memory. The first thread does
/// not if it has exited before the others.
fn live_thread(proc: &OwnedFd, id: u32) -> io::Result<Option<(String, String)>> {
    let Some(status) = read(proc, &format!("{id}/status"))? else { return Ok(None) };
    if field(&status, "VmRSS:").is_none() && field(&status, "Threads:") > Some(1) {
        for thread in ids_in(proc, &format!("{id}/task")).unwrap_or_default() {
            let folder = format!("{id}/task/{thread}");
            let status = read(proc, &format!("{folder}/status"))?;
            if let Some(status) = status.filter(|it| field(it, "VmRSS:").is_some()) {
                return Ok(Some((folder, status)));
            }
        }
    }
    Ok(Some((id.to_string(), status)))
}

fn has_ended(proc: &OwnedFd, folder: &str) -> bool {
    let status = read(proc, &format!("{folder}/status"));
    status.is_ok_and(|status| status.is_none_or(|it| field(&it, "Threads:") <= Some(1)))
}

fn open(proc: &OwnedFd, path: &str) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

fn ids_in(proc: &OwnedFd, folder: &str) -> io::Result<Vec<u32>> {
    let entries = Dir::new(open(proc, folder)?)?.map_while(Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
}

/// `None` if the process has ended.
fn read(proc: &OwnedFd, path: &str) -> io::Result<Option<String>> {
    let mut bytes = Vec::with_capacity(4096);
    let file = open(proc, path).map(File::from).map_err(io::Error::from);
    match file.and_then(|mut file| file.read_to_end(&mut bytes)) {
        Ok(_) => Ok(Some(String::from_utf8_lossy(&bytes).into())),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The kernel escapes a line break in a process's name, so no line can be forged.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

fn kilobytes(text: &str, name: &str) -> u64 {
    field(text, name).unwrap_or(0) << 10
}

fn ipc_bytes(mut table: &File, weights: &[(&str, u64)]) -> io::Result<u64> {
    let mut text = String::with_capacity(1024);
    table.rewind()?;
    table.read_to_string(&mut text)?;
    let mut rows = text.lines().map(str::split_whitespace);
    let Some(columns) = rows.next() else { return Ok(0) };
    let cells = rows.flat_map(|row| row.zip(columns.clone()));
    let bytes = cells.filter_map(|(cell, column)| {
        Some(weights.iter().find(|(name, _)| *name == column)?.1 * cell.parse::<u64>().ok()?)
    });
    Ok(bytes.sum())
}
