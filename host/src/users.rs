//! The file of users of a server or a coordinator, which the operator may change at any time.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use donjon_protocol::crypto::PublicKey;
use parking_lot::Mutex;

use crate::Result;

pub const READING_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default, PartialEq)]
pub struct Users {
    pub keys: BTreeSet<PublicKey>,
    /// One for each line that is left out.
    pub problems: Vec<String>,
}

/// A key on each line. What follows it, or a `#`, is a comment.
pub fn parse_users(bytes: &[u8]) -> Users {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let mut users = Users::default();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let word = line.split('#').next().and_then(|line| line.split_whitespace().next());
        match word.map(str::parse) {
            Some(Ok(key)) => _ = users.keys.insert(key),
            Some(Err(error)) => users.problems.push(format!("line {number}: {error}")),
            None => {}
        }
    }
    users
}

pub struct UsersFile {
    path: PathBuf,
    /// The problems that have been logged already.
    problems: Mutex<BTreeSet<String>>,
}

impl UsersFile {
    pub fn at(path: PathBuf) -> Self {
        Self { path, problems: Mutex::default() }
    }

    /// Logs each problem when it is new.
    pub fn read(&self) -> Result<BTreeSet<PublicKey>> {
        let path = &self.path;
        let users =
            donjon_local_files::read(path, donjon_local_files::MAX_TEXT).map(|it| parse_users(&it));
        let left_out = |problem| format!("{}, {problem}; it is left out", path.display());
        let problems = match &users {
            Ok(users) => users.problems.iter().map(left_out).collect(),
            Err(error) => BTreeSet::from([format!("{error}; no order is taken meanwhile")]),
        };
        let mut known = self.problems.lock();
        problems.difference(&known).for_each(|it| crate::log(format_args!("donjon: {it}")));
        *known = problems;
        Ok(users?.keys)
    }
}
