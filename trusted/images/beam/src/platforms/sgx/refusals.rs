//! Tells the owner what the workload was refused, which an error number alone would not.

use std::io::{self, Write};

use donjon_sgx_beam_launch::RefusalCounts;
use parking_lot::Mutex;

static REFUSALS: Mutex<RefusalCounts> = Mutex::new(RefusalCounts::new());

/// The workload's standard error leads to the log, or to the client of a run.
pub fn log(refusal: &str) {
    let line = REFUSALS.lock().count(refusal);
    if let Some(line) = line {
        // The write fails only if the workload has closed the stream.
        let _ = io::stderr().write_all(format!("donjon: {line}\n").as_bytes());
    }
}
