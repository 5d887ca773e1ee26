//! When and on what a group was measured.

use std::fs::read_to_string;
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::process::{proc_field, run};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub date: String,
    pub machine: String,
}

impl Conditions {
    pub fn here() -> Self {
        let [processors, system, kernel] =
            ["/proc/cpuinfo", "/etc/os-release", "/proc/sys/kernel/osrelease"]
                .map(|path| read_to_string(path).unwrap());
        let cores = std::thread::available_parallelism().unwrap();
        let sort = if processors.contains(" hypervisor") { "virtual cores" } else { "cores" };
        let model = value(&processors, "model name");
        let gigabytes = proc_field("/proc/meminfo", "MemTotal").unwrap().div_ceil(1 << 20);
        let system = value(&system, "PRETTY_NAME");
        let kernel = kernel.split(['.', '-']).take(2).collect::<Vec<_>>().join(".");
        let disk =
            run(Command::new("findmnt").args(["-nfo", "FSTYPE", "-T"]).arg(std::env::temp_dir()));
        let release = "io:put_chars(erlang:system_info(otp_release)), halt().";
        let otp = run(Command::new("erl").args(["-noshell", "-eval", release]));
        Self {
            date: jiff::Timestamp::now().strftime("%F").to_string(),
            machine: format!(
                "{cores} {sort} ({model}), {gigabytes} GB, {system}, Linux {kernel}, {disk}, OTP {otp}"
            ),
        }
    }
}

/// The ticks of all cores since boot.
pub struct CoreTime {
    stolen: f64,
    all: f64,
}

impl CoreTime {
    pub fn now() -> Self {
        let report = read_to_string("/proc/stat").unwrap();
        // The eighth count is the time that the hypervisor took. Later counts are parts of earlier
        // ones.
        let counts = report.split_whitespace().skip(1).take(8);
        let ticks: Vec<f64> = counts.map(|it| it.parse().unwrap()).collect();
        Self { stolen: ticks[7], all: ticks.iter().sum() }
    }

    pub fn share_stolen_since(&self) -> f64 {
        let now = Self::now();
        (now.stolen - self.stolen) / (now.all - self.all).max(1.0)
    }
}

fn value<'a>(text: &'a str, name: &str) -> &'a str {
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap_or("unknown").trim_matches(['\t', ' ', ':', '=', '"'])
}
