//! Tells a program that is missing from one whose interpreter is. Linux gives one error for both.

use std::io;
use std::process::Command;

pub const ADVICE: &str = "; the file is there, so its interpreter is not: check a script's first \
                          line, which must not end in CRLF, or a binary's loader";

/// Whether `command` has failed with `error` although its program is there.
pub fn is_missing(command: &Command, error: &io::Error) -> bool {
    let program = command.get_program();
    let given = command.get_envs().find(|(name, _)| *name == "PATH").and_then(|it| it.1);
    let folders = match program.as_encoded_bytes().contains(&b'/') {
        true => ".".into(),
        false => given.map(Into::into).or(std::env::var_os("PATH")).unwrap_or_default(),
    };
    error.kind() == io::ErrorKind::NotFound
        && std::env::split_paths(&folders).any(|it| it.join(program).is_file())
}
