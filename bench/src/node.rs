//! A BEAM that runs the same modules, inside an enclave or outside.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Stdio};

use donjon_protocol::crypto::Nonce;
use donjon_protocol::value::Value;
use donjon_session::Session;
use donjon_tests::free_port;

use crate::process::{Process, run};
use crate::rig::Rig;
use crate::samples::seconds;

pub trait Node {
    /// `function` is `MODULE:FUNCTION`.
    fn call(&mut self, function: &str, arguments: &[i64]) -> i64;

    /// The seconds that a function took by its own account.
    fn time(&mut self, function: &str, arguments: &[i64]) -> f64 {
        self.call(function, arguments) as f64 / 1e9
    }
}

pub struct Inside(Session);

impl Inside {
    pub fn open(rig: &Rig, name: &str) -> Self {
        Self(rig.session(name, false))
    }

    /// The mean seconds of a call that does nothing.
    pub fn round_trip(&mut self, calls: i64) -> f64 {
        let call = |number| assert_eq!(self.call("bench_work:echo", &[number]), number);
        seconds(|| (0..calls).for_each(call)) / calls as f64
    }
}

impl Node for Inside {
    fn call(&mut self, function: &str, arguments: &[i64]) -> i64 {
        match self.0.call(function, arguments.iter().map(|it| (*it).into()).collect(), false) {
            Ok((Value::Integer(number), _)) => number.try_into().unwrap(),
            other => panic!("{function} gave {other:?}"),
        }
    }
}

/// The `erl` on `PATH`, which is also an enclave's default runtime.
pub struct Outside {
    child: Process,
    output: Lines<BufReader<ChildStdout>>,
}

impl Outside {
    /// Returns once it answers, with the JIT on.
    pub fn start(rig: &Rig, flags: &[&str]) -> Self {
        let mut erl = rig.program("erl");
        erl.args(["-noshell", "-pa", "."]).args(flags).args(["-s", "bench_peer", "serve"]);
        let mut child = Process::start(erl.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let output = BufReader::new(child.0.stdout.take().unwrap()).lines();
        let mut node = Self { child, output };
        assert_eq!(node.call("bench_work:jit", &[]), 1, "the BEAM outside has no JIT");
        node
    }

    /// Two nodes with OTP's TLS distribution, and the port of the first.
    pub fn pair_over_tls(rig: &Rig) -> (Self, Self, u16) {
        let write_options = "-noshell -s bench_dist write_options -s erlang halt";
        run(rig.program("erl").args(write_options.split(' ')));
        let (cookie, port) = (Nonce::random(), free_port());
        let distributed = |port: u16| {
            let flags = format!(
                "-name n{port}@127.0.0.1 -setcookie {cookie} -start_epmd false \
                 -epmd_module bench_dist -proto_dist inet_tls -ssl_dist_optfile tls.options \
                 -kernel inet_dist_use_interface {{127,0,0,1}}"
            );
            Self::start(rig, &flags.split(' ').collect::<Vec<_>>())
        };
        (distributed(port), distributed(free_port()), port)
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }
}

impl Node for Outside {
    fn call(&mut self, function: &str, arguments: &[i64]) -> i64 {
        let arguments: Vec<_> = arguments.iter().map(i64::to_string).collect();
        let line = format!("{} {}\n", function.replace(':', " "), arguments.join(" "));
        self.child.0.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        let mut printed = Vec::new();
        for line in self.output.by_ref().map_while(Result::ok) {
            match line.strip_prefix("= ") {
                Some(result) => return result.parse().unwrap(),
                None => printed.push(line),
            }
        }
        panic!("the BEAM outside ended in {function}:\n{}", printed.join("\n"));
    }
}
