//! The file of users, which the operator may change at any time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;

use super::Server;
use crate::Result;

const READING_INTERVAL: Duration = Duration::from_millis(500);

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

impl Server {
    /// Logs each problem when it is new.
    pub(super) fn read_users(&self) -> Result<BTreeSet<PublicKey>> {
        let path = &self.rules.users;
        let users =
            donjon_local_files::read(path, donjon_local_files::MAX_TEXT).map(|it| parse_users(&it));
        let left_out = |problem| format!("{}, {problem}; it is left out", path.display());
        let problems = match &users {
            Ok(users) => users.problems.iter().map(left_out).collect(),
            Err(error) => BTreeSet::from([format!("{error}; no order is taken meanwhile")]),
        };
        let mut known = self.user_problems.lock();
        problems.difference(&known).for_each(|it| crate::log(format_args!("donjon: {it}")));
        *known = problems;
        Ok(users?.keys)
    }

    pub(super) fn is_former_user(&self, key: PublicKey) -> bool {
        self.folder_of(key).exists() && self.read_users().is_ok_and(|users| !users.contains(&key))
    }

    /// Stops the enclaves of users who are removed, and resumes them when those are back.
    pub(super) fn follow_users(self: &Arc<Self>, mut before: BTreeSet<PublicKey>) {
        let mut suspended = BTreeSet::new();
        while !self.closing.load(Relaxed) {
            std::thread::sleep(READING_INTERVAL);
            let Ok(now) = self.read_users() else { continue };
            // An editor may have been halfway through writing the file, so a user counts as removed
            // only if two readings in a row lack the key.
            let mut removed = self.accounts.lock().clone();
            removed.retain(|user, _| !now.contains(user) && !before.contains(user));
            for user in removed.keys().filter(|user| suspended.insert(**user)) {
                crate::log(format_args!("donjon: {user} is no user now; stopping their enclaves"));
            }
            let why = Fault::host("its owner is no longer a user of the server");
            super::end_all(removed.values(), &why);
            for user in &now {
                let is_new = !self.accounts.lock().contains_key(user);
                if suspended.remove(user) || is_new {
                    let failed = |error| crate::log(format_args!("donjon: {user}: {error}"));
                    self.resume_all(*user).unwrap_or_else(failed);
                }
            }
            before = now;
        }
    }
}
