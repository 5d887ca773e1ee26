//! The sealed data folder, beside the host's own file system and gocryptfs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use donjon_tests::{Platform, checkout, eventually};
use tempfile::TempDir;

use super::{Group, STEADY};
use crate::comparison::{OURS, PEERS, Side, compare};
use crate::figure::{Target, Unit};
use crate::process::{Process, run};
use crate::rig::Rig;
use crate::samples::{MEGABYTE, seconds};

pub const GROUP: Group = Group {
    name: "data",
    title: "The data folder",
    about: "One C program does the same work in an enclave, on the host's own file system, and in \
            gocryptfs over that. Each piece of writing ends with a sync. SQLite is in WAL mode, \
            and syncs each commit. Before reading, the kernel's cache of the file is dropped: the \
            plain file then comes from the disk, and the other two from their cached ciphertext. \
            A synced write takes ten context switches inside, and five outside. In its profile the \
            cores are idle two thirds of the time, and the core's own code has 4%.",
    measure,
};

/// What it is, the work in `disk.c`, how much of it, and its target.
type Work = (&'static str, &'static str, i64, Target);

/// Of the file that `write` makes, and that the other work uses.
const MEGABYTES: i64 = 128;
const BESIDE_PLAIN: [Work; 4] = [
    ("sequential write, each MB", "write", MEGABYTES, Target::None),
    ("sequential read, each MB", "read", MEGABYTES, Target::None),
    ("synced write of 4 KB", "synced-write", 200, Target::Ratio(1.5)),
    ("SQLite commit", "commit", 200, Target::Ratio(1.5)),
];
const BESIDE_GOCRYPTFS: [Work; 4] = [
    ("sequential write, each MB", "write", MEGABYTES, Target::Ratio(1.0)),
    ("sequential read, each MB", "read", MEGABYTES, Target::Ratio(1.0)),
    ("random write of 4 KB", "random-write", 5000, Target::Ratio(1.0)),
    ("random read of 4 KB", "random-read", 5000, Target::Ratio(1.0)),
];

/// Builds `disk.c` as the program `disk`, and as a library for [`Enclave`].
pub fn compile(rig: &Rig) {
    rig.machine.file("disk.c", include_str!("../../c/disk.c"));
    let include = format!("-I{}", checkout().join("include").display());
    for output in [&["-o", "disk"][..], &["-shared", "-fPIC", "-o", "disk.so"]] {
        run(rig.program("cc").args(["-O2", &include, "disk.c", "-lsqlite3"]).args(output));
    }
}

fn measure(rig: &Rig) {
    compile(rig);
    rig.table("beside the host's file system");
    beside(rig, "plain file", &BESIDE_PLAIN, Folder::plain);
    rig.table("beside gocryptfs");
    beside(rig, "gocryptfs", &BESIDE_GOCRYPTFS, Folder::encrypted);
    reclaiming(rig);
    // Elsewhere the folder is held in memory.
    if rig.platform == Platform::Process {
        starting(rig);
    }
}

pub struct Enclave<'a>(&'a Rig, String);

impl<'a> Enclave<'a> {
    pub fn start(rig: &'a Rig, name: &str, options: &[&str]) -> Self {
        rig.start_afresh("native", name, &[&["--timeout", "0"], options].concat());
        rig.machine.donjon(&["deploy", name, "disk.so"]).ok();
        Self(rig, name.into())
    }

    pub fn work(&self, work: &str, count: i64, megabytes: i64) -> f64 {
        let line = format!("call {} measure {work:?} {count} {megabytes}", self.1);
        self.0.machine.line(&line).json().as_f64().unwrap()
    }
}

impl Drop for Enclave<'_> {
    fn drop(&mut self) {
        self.0.machine.donjon(&["rm", &self.1, "--force"]);
    }
}

/// A new folder outside any enclave.
pub struct Folder<'a> {
    rig: &'a Rig,
    gocryptfs: Option<(Process, TempDir)>,
    folder: TempDir,
}

impl<'a> Folder<'a> {
    pub fn plain(rig: &'a Rig) -> Self {
        Self { rig, gocryptfs: None, folder: TempDir::new_in(rig.machine.path("")).unwrap() }
    }

    fn encrypted(rig: &'a Rig) -> Self {
        let (mut it, cipher) = (Self::plain(rig), TempDir::new_in(rig.machine.path("")).unwrap());
        let common = ["-q", "-passfile", &rig.machine.file("password", "a password")];
        let gocryptfs = |options: &[&str]| {
            let mut command = rig.program("gocryptfs");
            command.args(common).args(options).arg(cipher.path());
            command
        };
        run(&mut gocryptfs(&["-init", "-scryptn", "10"]));
        let server =
            Process::start(gocryptfs(&["-fg"]).arg(it.folder.path()).stdout(Stdio::null()));
        let device = |folder: &TempDir| fs::metadata(folder).unwrap().dev();
        eventually("it is mounted", || (device(&it.folder) != device(&cipher)).then_some(()));
        it.gocryptfs = Some((server, cipher));
        it
    }

    pub fn work(&self, work: &str, count: i64, megabytes: i64) -> f64 {
        let mut program = Command::new(self.rig.machine.path("disk"));
        program.current_dir(&self.folder).args([work, &count.to_string(), &megabytes.to_string()]);
        run(&mut program).trim().parse().unwrap()
    }
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        if self.gocryptfs.is_some() {
            let _ = Command::new("fusermount").arg("-uz").arg(self.folder.path()).status();
        }
    }
}

fn beside<'a>(rig: &'a Rig, peer: &str, works: &[Work], make: fn(&'a Rig) -> Folder<'a>) {
    let loads = Vec::from_iter(works.iter().map(|(_, work, count, _)| (*work, rig.amount(*count))));
    let size = rig.amount(MEGABYTES);
    let times = compare(
        rig.plan(6, 3),
        &loads,
        &Side::new(
            |_| Enclave::start(rig, "disk", &[]),
            |it, &(work, count): &(&str, i64)| it.work(work, count, size) / count as f64,
        ),
        &Side::new(
            |_| make(rig),
            |it, &(work, count): &(&str, i64)| it.work(work, count, size) / count as f64,
        ),
    );
    for ((what, _, _, target), times) in works.iter().zip(times) {
        rig.record(what, peer, &times, Unit::Seconds, *target);
    }
}

fn reclaiming(rig: &Rig) {
    let (enclave, megabytes) = (Enclave::start(rig, "churn", &[]), rig.amount(256));
    rig.table(&format!("while {megabytes} MB are overwritten four times, at random"));
    enclave.work("write", megabytes, megabytes);
    let (sealed, is_done) =
        (rig.machine.home().join("enclaves/churn/sealed"), AtomicBool::new(false));
    let (longest, most_used) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = 0;
            while !is_done.load(Relaxed) {
                std::thread::sleep(Duration::from_millis(50));
                most = disk_use(&sealed).max(most);
            }
            most
        });
        let churn = || enclave.work("churn", 4 * 16 * megabytes, megabytes);
        let longest = std::panic::catch_unwind(std::panic::AssertUnwindSafe(churn));
        is_done.store(true, Relaxed);
        (longest.expect("the file is overwritten"), watcher.join().unwrap())
    });
    rig.record_alone("the longest write", longest, Unit::Seconds, Target::AtMost(0.1));
    let sizes = [most_used as f64, megabytes as f64 * MEGABYTE];
    rig.record_size("the most disk in use", "live data", sizes, Target::Ratio(2.0));
}

fn disk_use(path: &Path) -> u64 {
    let inner = fs::read_dir(path).into_iter().flatten().flatten();
    let own = fs::metadata(path).map_or(0, |it| it.blocks() * 512);
    own + inner.map(|entry| disk_use(&entry.path())).sum::<u64>()
}

fn starting(rig: &Rig) {
    rig.table("a start, up to the first answer");
    let megabytes = if rig.quick { 20 } else { 10 << 10 };
    let enclaves = [(OURS, megabytes), (PEERS[0], 10), (PEERS[1], 10)].map(|(slot, megabytes)| {
        let enclave = Enclave::start(rig, &format!("filled{slot}"), &[]);
        enclave.work("write", megabytes, megabytes);
        enclave
    });
    let side = Side::one_shot(|slot, ()| {
        let enclave = &enclaves[slot];
        rig.restart("native", &enclave.1) + seconds(|| _ = enclave.work("random-read", 1, 10))
    });
    let times = compare(rig.plan(21, 1), &[()], &side, &side);
    let what = format!("with {megabytes} MB");
    rig.record(&what, "with 10 MB", &times[0], Unit::Seconds, Target::Ratio(STEADY));
}
