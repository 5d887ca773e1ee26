//! Deploying a large release: its time and memory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::Stdio;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::process::{memory, parent_of, proc_field, run, with_descendants};
use crate::rig::Rig;
use crate::samples::{MEGABYTE, Samples, seconds};

/// The megabytes of data in each release. The release without data gives the fixed costs.
const SIZES: [i64; 4] = [0, 50, 100, 200];

#[derive(Default)]
struct Trials {
    deploying: Samples,
    unpacking: Samples,
    /// Of the client, the launcher and the enclave.
    peaks: [Samples; 3],
}

pub const GROUP: Group = Group {
    name: "deploy",
    title: "Deploying a release",
    about: "Until the release has stayed up for two seconds. Time must be linear in size. The enclave needs one \
            copy in memory to run from, and one more is allowed.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("a release with incompressible data");
    let runtime = rig.unpack_shop();
    let sizes = SIZES.map(|size| if size == 0 { 0 } else { rig.amount(size) });
    let tarballs = sizes.map(|size| pack(rig, size));
    let mut trials = <[Trials; 4]>::default();
    for _ in 0..rig.rounds(3) {
        for (tarball, trials) in tarballs.iter().zip(&mut trials) {
            rig.start("shop", &["--runtime", &runtime]);
            deploy(rig, tarball, trials);
            rig.machine.donjon(&["rm", "shop"]).ok();
            trials.unpacking.0.push(unpack(rig, tarball));
        }
    }
    record_times(rig, sizes, &trials);
    record_peaks(rig, sizes[3], &trials[0], &trials[3]);
}

fn record_times(rig: &Rig, sizes: [i64; 4], trials: &[Trials; 4]) {
    for (size, trials) in sizes.iter().zip(trials) {
        let times = [trials.deploying.clone(), trials.unpacking.clone()];
        rig.record(&format!("with {size} MB"), "`tar -xzf`", &times, Unit::Seconds, Target::None);
    }
    let fixed = trials[0].deploying.median();
    let each = [3, 1].map(|at| trials[at].deploying.map(|time| (time - fixed) / sizes[at] as f64));
    let (what, peer) =
        (format!("each added MB, at {} MB", sizes[3]), format!("at {} MB", sizes[1]));
    rig.record(&what, &peer, &each, Unit::Seconds, Target::Ratio(STEADY));
}

fn record_peaks(rig: &Rig, size: i64, empty: &Trials, full: &Trials) {
    let one_copy = Samples(vec![size as f64 * MEGABYTE]);
    let mut total = full.deploying.map(|_| 0.0);
    for (at, party) in ["client", "launcher", "enclave"].iter().enumerate() {
        let added = full.peaks[at].map(|peak| peak - empty.peaks[at].median());
        total.0.iter_mut().zip(&added.0).for_each(|(total, added)| *total += added);
        let what = format!("peak memory added, {party}");
        rig.record(&what, "one copy", &[added, one_copy.clone()], Unit::Bytes, Target::None);
    }
    // The enclave needs one copy to run from, and one more is allowed.
    rig.record(
        "peak memory added, all",
        "one copy",
        &[total, one_copy],
        Unit::Bytes,
        Target::Ratio(2.0),
    );
}

/// Deflate stores data that it cannot compress, so not compressing gives a similar file sooner.
fn pack(rig: &Rig, megabytes: i64) -> String {
    let mut noise = File::open("/dev/urandom").unwrap().take((megabytes as u64) << 20);
    let data = rig.machine.path("shop/lib/shop-1.0.0/priv/data");
    io::copy(&mut noise, &mut File::create(data).unwrap()).unwrap();

    let tarball = rig.machine.path(&format!("shop-{megabytes}.tar.gz"));
    let mut gzip = GzEncoder::new(File::create(&tarball).unwrap(), Compression::none());
    let mut tar = rig.program("tar");
    let mut tar = tar.args(["-c", "-C", "shop", "."]).stdout(Stdio::piped()).spawn().unwrap();
    io::copy(tar.stdout.as_mut().unwrap(), &mut gzip).unwrap();
    assert!(tar.wait().unwrap().success());
    // Otherwise the first deployment would wait for these files to reach the disk.
    gzip.finish().unwrap().sync_all().unwrap();
    tarball
}

fn unpack(rig: &Rig, tarball: &str) -> f64 {
    let folder = rig.machine.path("unpacked");
    fs::create_dir(&folder).unwrap();
    let time = seconds(|| _ = run(rig.program("tar").args(["-xzf", tarball, "-C", &folder])));
    fs::remove_dir_all(folder).unwrap();
    time
}

fn deploy(rig: &Rig, tarball: &str, trials: &mut Trials) {
    let launcher = parent_of(rig.machine.pid("shop"));
    // The enclave's files are in a tmpfs, which counts towards no process but only the machine.
    let shared = || proc_field("/proc/meminfo", "Shmem").unwrap() as f64 * 1024.0;
    let (shared_before, mut peaks) = (shared(), [0f64; 3]);

    let mut command = rig.machine.command(&["deploy", "shop", tarball]);
    let log = rig.machine.path("deploy.log");
    command.stdout(Stdio::null()).stderr(File::create(&log).unwrap());
    let start = Instant::now();
    let mut client = command.spawn().unwrap();
    while client.try_wait().unwrap().is_none() {
        // The workload restarts into the release, so its processes change.
        let processes = with_descendants(launcher);
        let private: f64 = processes[1..].iter().flat_map(|it| memory(*it, "RssAnon")).sum();
        let enclave = Some(private + shared() - shared_before);
        let now = [memory(client.id(), "VmHWM"), memory(launcher, "VmHWM"), enclave];
        peaks.iter_mut().zip(now).for_each(|(peak, now)| *peak = peak.max(now.unwrap_or(0.0)));
        std::thread::sleep(Duration::from_millis(5));
    }
    trials.deploying.0.push(start.elapsed().as_secs_f64());
    assert!(client.wait().unwrap().success(), "{}", fs::read_to_string(log).unwrap());
    trials.peaks.iter_mut().zip(peaks).for_each(|(samples, peak)| samples.0.push(peak));
}
