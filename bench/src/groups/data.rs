//! The sealed data folder, beside the host's own file system and gocryptfs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use donjon_tests::{Platform, Process, checkout, eventually};

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::{MEGABYTE, Samples, in_turns, seconds};

pub const GROUP: Group = Group {
    name: "data",
    title: "The data folder",
    about: "One C program does the same work in an enclave, on the host's own file system, and in \
            gocryptfs over that. Each piece of writing ends with a sync. SQLite is in WAL mode, \
            and syncs each commit. Before reading, the kernel's cache of the file is dropped: the \
            plain file then comes from the disk, and the other two from their cached ciphertext.",
    measure,
};

const PLAIN: &str = "plain file";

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
    beside_peers(rig);
    reclaiming(rig);
    // Elsewhere the folder is held in memory.
    if rig.platform == Platform::Process {
        starting(rig);
    }
}

pub struct Enclave<'a>(&'a Rig, &'a str);

impl<'a> Enclave<'a> {
    fn new(rig: &'a Rig, name: &'a str) -> Self {
        Self::with(rig, name, &[])
    }

    pub fn with(rig: &'a Rig, name: &'a str, options: &[&str]) -> Self {
        rig.launch("start", &[&["native", "--name", name, "--timeout", "0"], options].concat());
        rig.machine.donjon(&["deploy", name, "disk.so"]).ok();
        Self(rig, name)
    }

    fn start(&self) {
        self.0.launch("start", &["native", "--name", self.1, "--timeout", "0"]);
    }

    pub fn work(&self, work: &str, count: i64, megabytes: i64) -> f64 {
        let line = format!("call {} measure {work:?} {count} {megabytes}", self.1);
        self.0.machine.line(&line).json().as_f64().unwrap()
    }
}

impl Drop for Enclave<'_> {
    fn drop(&mut self) {
        self.0.machine.donjon(&["stop", self.1]);
    }
}

struct Gocryptfs {
    folder: String,
    _server: Process,
}

impl Gocryptfs {
    fn mount(rig: &Rig) -> Self {
        let (cipher, folder) = (rig.machine.path("cipher"), rig.machine.path("gocryptfs"));
        [&cipher, &folder].into_iter().for_each(|it| fs::create_dir(it).unwrap());
        let common = ["-q", "-passfile", &rig.machine.file("password", "a password")];
        run(rig.program("gocryptfs").args(common).args(["-init", "-scryptn", "10", &cipher]));
        let mut server = rig.program("gocryptfs");
        server.args(common).args(["-fg", &cipher, &folder]).stdout(Stdio::null());
        let _server = Process::spawn(&mut server);
        let device = |path: &str| fs::metadata(path).unwrap().dev();
        eventually("gocryptfs is mounted", || (device(&folder) != device(&cipher)).then_some(()));
        Self { folder, _server }
    }
}

impl Drop for Gocryptfs {
    fn drop(&mut self) {
        let _ = Command::new("fusermount").args(["-uz", &self.folder]).status();
    }
}

fn beside_peers(rig: &Rig) {
    let (enclave, gocryptfs) = (Enclave::new(rig, "disk"), Gocryptfs::mount(rig));
    let (megabytes, many, few) = (rig.amount(128), rig.amount(5000), rig.amount(200));
    // What it is, the work, how much of it, and whether the target is set by the plain file.
    let works = [
        ("sequential write, each MB", "write", megabytes, false),
        ("sequential read, each MB", "read", megabytes, false),
        ("random write of 4 KB", "random-write", many, false),
        ("random read of 4 KB", "random-read", many, false),
        ("synced write of 4 KB", "synced-write", few, true),
        ("SQLite commit", "commit", few, true),
    ];
    let times = works.map(|(_, work, count, _)| {
        let outside = |folder: &str| {
            let mut program = Command::new(rig.machine.path("disk"));
            program.current_dir(folder).args([work, &count.to_string(), &megabytes.to_string()]);
            run(&mut program).trim().parse::<f64>().unwrap()
        };
        let mut samples = <[Samples; 3]>::default();
        // The sides take turns to go first, after a round to warm up.
        for round in 0..=rig.rounds(7) {
            for side in [0, 1, 2].map(|side| (side + round) % 3) {
                let time = match side {
                    0 => enclave.work(work, count, megabytes),
                    1 => outside(&rig.machine.path("")),
                    _ => outside(&gocryptfs.folder),
                };
                samples[side].0.extend((round > 0).then_some(time / count as f64));
            }
        }
        samples
    });
    for (side, title, peer, most) in [
        (1, "beside the host's file system", PLAIN, 1.5),
        (2, "beside gocryptfs", "gocryptfs", 1.0),
    ] {
        rig.table(title);
        for ((what, _, _, is_by_plain), samples) in works.iter().zip(&times) {
            let has_target = *is_by_plain == (peer == PLAIN);
            let target = if has_target { Target::Ratio(most) } else { Target::None };
            let pair = [samples[0].clone(), samples[side].clone()];
            rig.record(what, peer, &pair, Unit::Seconds, target);
        }
    }
}

fn reclaiming(rig: &Rig) {
    let (enclave, megabytes) = (Enclave::new(rig, "churn"), rig.amount(256));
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
    let sizes = [most_used as f64, megabytes as f64 * MEGABYTE].map(|it| Samples(vec![it]));
    rig.record("the most disk in use", "live data", &sizes, Unit::Bytes, Target::Ratio(2.0));
}

fn disk_use(path: &Path) -> u64 {
    let inner = fs::read_dir(path).into_iter().flatten().flatten();
    let own = fs::metadata(path).map_or(0, |it| it.blocks() * 512);
    own + inner.map(|entry| disk_use(&entry.path())).sum::<u64>()
}

fn starting(rig: &Rig) {
    rig.table("a start, up to the first answer");
    let megabytes = if rig.quick { 20 } else { 10 << 10 };
    let [large, small] = [("large", megabytes), ("small", 10)].map(|(name, megabytes)| {
        let enclave = Enclave::new(rig, name);
        enclave.work("write", megabytes, megabytes);
        enclave
    });
    let restart = |enclave: &Enclave| {
        rig.machine.donjon(&["stop", enclave.1]).ok();
        seconds(|| {
            enclave.start();
            enclave.work("random-read", 1, 10);
        })
    };
    let times = in_turns(rig.rounds(21), || restart(&large), || restart(&small));
    let what = format!("with {megabytes} MB");
    rig.record(&what, "with 10 MB", &times, Unit::Seconds, Target::Ratio(STEADY));
}
