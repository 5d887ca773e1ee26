//! The commands and configuration that users copy.

const GUIDE: &str = include_str!("../../../../docs/servers.md");

/// The first block of code that holds `words`.
#[track_caller]
pub fn block(words: &str) -> &'static str {
    let mut blocks = GUIDE.split("```").skip(1).step_by(2);
    let block = blocks.find(|block| block.contains(words)).expect("the guide has such a block");
    block.split_once('\n').unwrap().1
}

/// The path in the first line of a block of configuration.
pub fn path_of(configuration: &str) -> &str {
    configuration.lines().next().unwrap().trim_start_matches("# ")
}
