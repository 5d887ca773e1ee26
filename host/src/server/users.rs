//! Follows the file of users, and stops or resumes their enclaves.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::fault::Fault;

use super::Server;
use crate::users::READING_INTERVAL;

impl Server {
    pub(super) fn is_former_user(&self, key: PublicKey) -> bool {
        self.folder_of(key).exists() && self.users.read().is_ok_and(|users| !users.contains(&key))
    }

    /// Stops the enclaves of users who are removed, and resumes them when those are back.
    pub(super) fn follow_users(self: &Arc<Self>, mut before: BTreeSet<PublicKey>) {
        let mut suspended = BTreeSet::new();
        while !self.closing.load(Relaxed) {
            std::thread::sleep(READING_INTERVAL);
            let Ok(now) = self.users.read() else { continue };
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
