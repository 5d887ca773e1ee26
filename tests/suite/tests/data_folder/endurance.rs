//! Many kills, and far more data than memory. `make soak` runs these at full size.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use donjon_protocol::crypto::Secret;
use donjon_session::host_client::HostClient;
use donjon_session::{Address, Value};
use donjon_tests::{Process, Random, is_alive, rounds};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::rig::App;

/// A round is mostly waiting, so several enclaves take theirs side by side.
const LANES: u64 = 4;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |it| it.parse().expect("a whole number"))
}

/// The launcher that `start` would leave, as a child. A new one does not wait before it restarts.
fn launch(app: &App) -> (Process, u32) {
    let mut command = app.command(&["reside", "app"]);
    let log = File::create(app.path("launcher.log")).unwrap();
    let mut launcher =
        Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log));
    let ready = launcher.0.stdout.as_mut().unwrap().read_exact(&mut [0; 5]);
    assert!(ready.is_ok(), "{:?}", std::fs::read_to_string(app.path("launcher.log")));
    let host_client =
        HostClient::connect(&Address::Local(app.home().join("enclaves/app"))).unwrap();
    let standing = host_client.inspect(&Secret::random(), &"app".parse().unwrap()).unwrap();
    (launcher, standing.pid.unwrap())
}

/// Gives how many steps were acknowledged.
fn kill_while_writing(kills: u64, seed: u64) -> i64 {
    let (app, mut random) = (App::native("steps", "", ""), Random(seed));
    app.call("step", json!([1])).ok();
    app.line("stop app").ok();
    let mut acknowledged = 1;
    for round in 0..=kills {
        let ((mut launcher, core), place) = (launch(&app), format!("seed {seed}, round {round}"));
        let mut session = app.session_with("app");
        let found = session.call("last_step", Vec::new(), false).map(|(last, _)| last);
        let Ok(Value::Integer(last)) = found else { panic!("{place}: {found:?}") };
        let last = i64::try_from(last).unwrap();
        assert!(
            (acknowledged..=acknowledged + 1).contains(&last),
            "{place}: {last} of {acknowledged}"
        );
        acknowledged = last + 1;
        session.call("step", vec![acknowledged.into()], false).expect(&place);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while session.call("step", vec![(acknowledged + 1).into()], false).is_ok() {
                    acknowledged += 1;
                }
            });
            std::thread::sleep(Duration::from_micros(random.below(15_000) as u64));
            // Otherwise it dies with its launcher, which may be in the middle of a write.
            if random.below(2) == 0 {
                kill_process(Pid::from_raw(core as i32).unwrap(), Signal::KILL).unwrap();
            }
            launcher.0.kill().unwrap();
        });
        drop(launcher);
        let (sealed, start) = (File::open(app.sealed()).unwrap(), Instant::now());
        while is_alive(core) || sealed.try_lock().is_err() {
            assert!(start.elapsed().as_secs() < 120, "{place}: the enclave does not die");
            std::thread::sleep(Duration::from_millis(1));
        }
        // By hand, for a child that another test is starting has the descriptor too.
        sealed.unlock().unwrap();
    }
    acknowledged
}

#[test]
fn a_few_kills_lose_nothing_acknowledged() {
    kill_while_writing(rounds(20, 4) as u64, 1);
}

#[test]
#[ignore = "a soak test"]
fn soak_ten_thousand_kills_lose_nothing_acknowledged() {
    let kills = setting("DONJON_SOAK_KILLS", 10_000).div_ceil(LANES);
    let seed = setting("DONJON_SOAK_SEED", std::process::id().into());
    let steps: i64 = std::thread::scope(|scope| {
        let lanes =
            (0..LANES).map(|lane| scope.spawn(move || kill_while_writing(kills, seed + lane)));
        Vec::from_iter(lanes).into_iter().map(|lane| lane.join().unwrap()).sum()
    });
    println!("{} kills, {steps} acknowledged steps, none lost", kills * LANES);
}

#[test]
#[ignore = "a soak test"]
fn soak_twenty_gigabytes_and_a_million_files_need_little_memory() {
    let megabytes = setting("DONJON_SOAK_MEGABYTES", 20 << 10);
    let files = setting("DONJON_SOAK_FILES", 1_000_000);
    let app = App::native("steps", "", "--platform process --memory 256M");
    let timed = |what: &str, work: &dyn Fn()| {
        let start = Instant::now();
        work();
        println!("{what} took {:.1?}; the disk holds {} MB", start.elapsed(), app.disk_use() >> 20);
    };
    let bulk = |is_writing: u8| {
        let core = app.pid("app");
        app.call("bulk", json!([is_writing, megabytes, files])).ok();
        assert_eq!(app.pid("app"), core);
        let status = std::fs::read_to_string(format!("/proc/{core}/status")).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let kilobytes: u64 = peak.trim().trim_end_matches(" kB").parse().unwrap();
        println!("the core has taken {} MB at most", kilobytes >> 10);
        assert!(kilobytes < 256 << 10);
    };
    timed("writing", &|| bulk(1));
    timed("a crash and a start", &|| app.crash());
    timed("checking", &|| bulk(0));
}
