//! The commands and configuration that users copy.

use donjon_tests::manual::Page;

/// The first block of code that holds `words`.
#[track_caller]
pub fn block(words: &str) -> String {
    Page::read("docs/servers.md").block(words)
}

/// The path in the first line of a block of configuration.
pub fn path_of(configuration: &str) -> &str {
    configuration.lines().next().unwrap().trim_start_matches("# ")
}
