//! What the tests that need Gramine share.

use donjon_tests::Outcome;

/// The lines of a run in which the enclave says what it refused or ignored.
pub fn notices(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.stderr.lines().filter_map(|line| line.strip_prefix("donjon: "));
    lines.filter(|line| line.contains("refused") || line.contains(" on sgx")).collect()
}
