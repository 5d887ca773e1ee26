//! What a process uses, and whether that grows.
//!
//! A run has four quarters, of which the first warms up. The level of each is the lower quartile of
//! its samples, since requests come and go. A leak raises the level in both steps between the last
//! three quarters. A heap that only keeps what was freed raises it less with each step.

use std::fs;
use std::path::Path;

use donjon_protocol::identity::Kind;

use crate::heap::HeapProfile;

pub const QUARTERS: usize = 4;
/// Each measure with its noise. A step counts as a rise if it exceeds the noise plus a 32nd of the
/// level. Sizes are in KB.
pub const MEASURES: [(&str, u64); 6] = [
    ("memory", 1024),
    ("heap", 32),
    ("files", 512),
    ("descriptors", 1),
    ("threads", 1),
    ("mappings", 4),
];
/// One step alone is growth too, if it adds half of the level and this many times the noise.
const LEAP: u64 = 8;

pub type Usage = [u64; MEASURES.len()];

/// `None` once the process has gone.
pub fn usage(pid: u32, heap: &HeapProfile) -> Option<Usage> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name: &str| -> Option<u64> {
        status.lines().find_map(|it| it.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    // An enclave's files are in a tmpfs of its own, which counts towards no process.
    let root = rustix::fs::statvfs(format!("/proc/{pid}/root")).ok()?;
    let is_own = root.f_fsid != rustix::fs::statvfs("/").ok()?.f_fsid;
    Some([
        field("RssAnon:")? + field("VmSwap:")?,
        heap.kilobytes(),
        if is_own { (root.f_blocks - root.f_bfree) * root.f_frsize / 1024 } else { 0 },
        fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as u64,
        field("Threads:")?,
        fs::read_to_string(format!("/proc/{pid}/maps")).ok()?.lines().count() as u64,
    ])
}

pub struct History(pub [Vec<Usage>; QUARTERS]);

impl History {
    /// With all the room that it will need, since this process is watched too.
    pub fn for_samples(each_quarter: usize) -> Self {
        Self([(); QUARTERS].map(|()| Vec::with_capacity(each_quarter)))
    }

    /// The level of each quarter so far.
    pub fn levels(&self, measure: usize) -> Vec<u64> {
        let level = |samples: &Vec<Usage>| {
            let mut amounts: Vec<_> = samples.iter().map(|usage| usage[measure]).collect();
            amounts.sort_unstable();
            amounts.get(amounts.len() / 4).copied()
        };
        self.0.iter().map_while(level).collect()
    }

    pub fn faults(&self) -> Vec<String> {
        let judge = |(measure, (name, noise)): (usize, (&str, u64))| match self.levels(measure)[..]
        {
            [_, a, b, c] => grows([a, b, c], noise).then(|| format!("{name} grew: {a}, {b}, {c}")),
            _ => Some(format!("{name} was not measured in every quarter")),
        };
        MEASURES.into_iter().enumerate().filter_map(judge).collect()
    }
}

fn grows([first, second, third]: [u64; 3], noise: u64) -> bool {
    let step = noise + first / 32;
    second > first + step && third > second + step || third > first + first / 2 + LEAP * noise
}

/// In KB. A file may be removed meanwhile.
pub fn folder_size(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).unwrap().flatten().flat_map(|file| file.metadata());
    files.map(|file| file.len()).sum::<u64>() / 1024
}

/// The most that a sealed folder of the soak may take after so long, in KB. Its journals grow until
/// they are rewritten, so it has a ceiling and no floor. `log` is what `donjon logs` gives by then.
pub fn sealed_ceiling(kind: Kind, at_start: u64, log: u64, seconds: u64) -> u64 {
    // The table's, and the data folder's with its garbage, when they are about to be rewritten.
    let journals = if kind.runs_code() { 24 << 10 } else { 6 << 10 };
    // The log is meant to grow, up to its limit. Its records are padded, and dropped 4M at a time.
    let log = (log + log / 8).min(76 << 10);
    // The audit log is meant to grow, up to its limit: by a batch each second and for each change.
    let audit = (2 * seconds).min(128 << 10);
    // A release is kept beside the one before it, and a third may be on its way.
    3 * at_start + journals + log + audit
}

#[test]
fn a_steady_rise_or_a_leap_is_growth_and_a_step_is_not() {
    assert!(grows([9000, 10_500, 12_000], 1024) && grows([12, 14, 16], 1));
    assert!(grows([9000, 9000, 23_000], 1024) && grows([12, 30, 30], 1));
    assert!(!grows([9000, 13_000, 13_500], 1024) && !grows([12, 13, 14], 1));
    assert!(!grows([12_000, 10_500, 9000], 1024));
}
