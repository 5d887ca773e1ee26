//! Lua in an enclave, beside the system's lua5.4 on the same files.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use donjon_tests::{Daemon, Platform, built, checkout, free_port};

use super::Group;
use crate::comparison::{OURS, Side, compare};
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::{Samples, seconds};
use crate::socket_peer::record_beside_socket;

const PEER: &str = "lua5.4";
const LIMITS: [&str; 4] = ["--memory", "256M", "--timeout", "300s"];
/// For each example.
const SLOWEST: f64 = 1.05;

pub const GROUP: Group = Group {
    name: "lua",
    title: "Lua",
    about: "With limits on memory and time, beside the system's `lua5.4` on the same files. \
            The enclave's interpreter is another build of Lua, so a gain is that build's, and \
            none of the enclave's. An empty script's time has no single cause: it goes to starting \
            the command, checking the cached bundle, and making the sandbox and its processes.",
    measure,
};

fn measure(rig: &Rig) {
    let folders = ["bench/lua", "examples/filter", "examples/packets", "examples/wrk"];
    run(rig.program("cp").arg("-r").args(folders.map(|it| checkout().join(it))).arg("."));
    programs(rig);
    examples(rig);
    overheads(rig);
}

fn programs(rig: &Rig) {
    rig.table("programs");
    let names =
        r#"package.path = "lua/?.lua" for name in pairs((require("programs"))) do print(name) end"#;
    let names = run(rig.program(PEER).args(["-e", names]));
    let mut names: Vec<_> = names.lines().collect();
    names.sort_unstable();

    let start = |slot| match slot {
        OURS => {
            let mut inside = rig.machine.command(&[&["run"], &LIMITS[..], &["main.lua"]].concat());
            Worker::start(inside.current_dir(rig.machine.path("lua")))
        }
        _ => Worker::start(lua(rig, "lua", Wrapping::Plain, PEER).arg("main.lua")),
    };
    let side = Side::new(start, |worker, ()| {
        Samples(names.iter().map(|name| worker.time(name)).collect()).geometric_mean()
    });
    let times = compare(rig.plan(7, 2), &[()], &side, &side);
    let what = format!("the geometric mean of {}", names.len());
    rig.record(&what, PEER, &times[0], Unit::Seconds, Target::Ratio(0.95));
}

fn examples(rig: &Rig) {
    rig.table("the examples");
    let compare =
        |what, peer, (name, arguments): (&str, &[&str]), time: &dyn Fn(Wrapping) -> f64| {
            let times = compare(
                rig.plan(6, 1),
                &[()],
                &Side::new(|_| deploy(rig, name, arguments), |(), ()| time(Wrapping::Enclave)),
                &Side::one_shot(|_, ()| time(Wrapping::Plain)),
            );
            rig.record(what, peer, &times[0], Unit::Seconds, Target::Ratio(SLOWEST));
        };

    run(lua(rig, "filter", Wrapping::Plain, PEER).arg("generate.lua"));
    let filter = ["--file", "filter/rules.txt", "filter/filter.lua"];
    compare("filter, 32,000 packets", PEER, ("filter", &filter), &|wrapping| {
        let capture = File::open(rig.machine.path("filter/capture.pcap")).unwrap();
        timed(lua(rig, "filter", wrapping, PEER).arg("main.lua").stdin(capture))
    });

    let key = "07".repeat(32);
    let packets = ["--env", &format!("PACKET_KEY={key}"), "packets/packets.lua"];
    compare("packets, 250 there and back", PEER, ("packets", &packets), &|wrapping| {
        timed(lua(rig, "packets", wrapping, PEER).args(["main.lua", "250"]).env("PACKET_KEY", &key))
    });

    compare("wrk, each request", "wrk's LuaJIT", ("hooks", &["wrk/hooks.lua"]), &|wrapping| {
        let (mut server, port) = (rig.program("escript"), free_port().to_string());
        server.args(["wrk/server.escript", &port]);
        let _server = Daemon::start(server, rig.machine.path("server.log"));
        let mut wrk = lua(rig, "wrk", wrapping, "wrk");
        wrk.args(["-t1", "-c16", "-d1s", "-s", "script.lua", &format!("http://127.0.0.1:{port}")]);
        let report = run(&mut wrk);
        assert!(report.ends_with(" 0 wrong"), "{report}");
        let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
        1.0 / rate.unwrap().trim().parse::<f64>().unwrap()
    });
}

fn overheads(rig: &Rig) {
    rig.table("starting and calling");
    let script = rig.machine.file("empty.lua", "");
    let times = compare(
        rig.plan(if rig.platform == Platform::Process { 41 } else { 5 }, 1),
        &[()],
        &Side::one_shot(|_, ()| timed(&mut rig.machine.command(&["run", &script]))),
        &Side::one_shot(|_, ()| timed(rig.program(PEER).arg(&script))),
    );
    rig.record("run of an empty script", PEER, &times[0], Unit::Seconds, Target::Ratio(12.0));

    let start = |_| {
        deploy(rig, "echo", &["lua/echo.lua"]);
        Worker::start(lua(rig, "lua", Wrapping::Enclave, PEER).arg("calls.lua"))
    };
    let calls = rig.amount(5000);
    let wrapped = Side::new(start, |caller, _| caller.time(&calls.to_string()) / calls as f64);
    record_beside_socket(rig, "a warm wrapped call", &wrapped, Target::Ratio(1.0 / 3.0));
}

fn deploy(rig: &Rig, name: &str, arguments: &[&str]) {
    rig.start_afresh("lua", name, &LIMITS);
    rig.machine.donjon(&[&["deploy", name], arguments].concat()).ok();
}

/// Which `donjon` module a program finds.
#[derive(Clone, Copy)]
enum Wrapping {
    Enclave,
    Plain,
}

fn lua(rig: &Rig, folder: &str, wrapping: Wrapping, program: &str) -> Command {
    let module = checkout().join(match wrapping {
        Wrapping::Enclave => "client/lua",
        Wrapping::Plain => "bench/lua/plain",
    });
    let mut command = Command::new(program);
    command
        .current_dir(rig.machine.path(folder))
        .env("DONJON_HOME", rig.machine.home())
        .env("LUA_PATH", format!("./?.lua;{}/?.lua", module.display()))
        .env("LUA_CPATH", built("?.so"));
    command
}

/// From its start to its exit, with its output read from a pipe.
fn timed(command: &mut Command) -> f64 {
    seconds(|| {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    })
}

/// A Lua program that does some work for each line of its input, and then says `done`.
struct Worker {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Worker {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn time(&mut self, work: &str) -> f64 {
        let (input, mut answer) = (self.child.stdin.as_mut().unwrap(), String::new());
        seconds(|| {
            input.write_all(format!("{work}\n").as_bytes()).unwrap();
            self.output.read_line(&mut answer).unwrap();
            assert_eq!(answer, "done\n", "{work}");
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}
