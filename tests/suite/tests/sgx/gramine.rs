//! What the tests that need Gramine share.

use donjon_tests::{Outcome, Platform, platform};

/// CI has no Gramine, so this is no skip that it could fail on.
pub fn is_left_to_gramine() -> bool {
    let left = platform() == Platform::Process;
    if left {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let note = format!("NOT RUN {test}: it needs Gramine, and `make test-gramine` runs it\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    left
}

/// The lines of a run in which the enclave says what it refused or ignored.
pub fn notices(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.stderr.lines().filter_map(|line| line.strip_prefix("donjon: "));
    lines.filter(|line| line.contains("refused") || line.contains(" on sgx")).collect()
}
