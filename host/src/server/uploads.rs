//! Gets a bundle's files into the server's cache, at the cost of the user who needs them.

use std::collections::BTreeSet;
use std::io::{self, Read};

use donjon_launcher::frontend::{DeadlineStream, respond};
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::Response;
use donjon_protocol::text::Size;

use super::Server;
use super::account::Account;
use crate::bundle::{self, Tree};
use crate::{Result, Step};

/// How many of a user's trees are kept even though nothing runs from them.
const KEPT_TREES: usize = 8;

impl Server {
    /// Call it while holding the account's `changing`.
    pub(super) fn tree_for(
        &self,
        account: &Account,
        wanted: Digest,
        source: &mut DeadlineStream,
    ) -> Result<Tree> {
        let (uploads, cached) = (account.uploads()?, self.launcher.trees.get(wanted));
        if let (true, Some(tree)) = (uploads.contains_key(&wanted), &cached) {
            return Ok(tree.clone());
        }
        if uploads.len() >= KEPT_TREES || uploads.contains_key(&wanted) {
            self.evict(account)?;
        }
        if let Some(tree) = cached {
            let _no_eviction = self.evicting.read();
            if self.launcher.trees.get(wanted).is_some() {
                let size = tree.size();
                if account.disk.take(size).is_ok() {
                    return account.note_upload(wanted, size).map(|()| tree);
                }
            }
        }

        respond(source.client, &Response::SendBundle).step("ask for the bundle")?;
        let announced: u64 = source.receive(16)?;
        self.charge(account, announced)?;
        let asked = respond(source.client, &Response::Done).step("ask for the bundle");
        asked.inspect_err(|_| account.disk.give_back(announced))?;
        let mut upload = source.take(announced);
        let received = bundle::read(&self.launcher.trees, &mut upload);
        let drained = io::copy(&mut upload, &mut io::sink());
        account.disk.give_back(announced);
        let (_, tree) = received?;
        let kept = drained.step("receive the bundle").map_err(crate::Error::from).and_then(|_| {
            if tree.digest != wanted {
                return Err(
                    Fault::failed("the bundle's files are not those that its label names").into()
                );
            }
            let size = tree.size();
            self.charge(account, size)?;
            account.note_upload(wanted, size)
        });
        if kept.is_err() {
            self.remove_unclaimed(&[tree.digest])?;
        }
        kept.map(|()| tree)
    }

    fn charge(&self, account: &Account, size: u64) -> Result<()> {
        if account.disk.take(size).is_err() {
            self.evict(account)?;
            account.disk.take(size).map_err(|_| {
                let (size, quota) = (Size(size), Size(self.rules.disk));
                Fault::limit(format!(
                    "a bundle of {size} does not fit the server's disk quota of {quota}, of which \
                     sealed state and the bundles in use take {}; remove an enclave, or ask the \
                     operator for more",
                    Size(account.disk.used())
                ))
            })?;
        }
        Ok(())
    }

    fn evict(&self, account: &Account) -> Result<()> {
        let running = account.running.lock();
        let spare = running.spare.iter().map(|spare| &spare.identity);
        let in_use: BTreeSet<_> = running.identities().chain(spare).map(|it| it.tree).collect();
        drop(running);
        self.remove_unclaimed(&account.release_uploads(&in_use)?)
    }

    fn remove_unclaimed(&self, trees: &[Digest]) -> Result<()> {
        let _alone = self.evicting.write();
        let users = self.launcher.home.users();
        let mut claimed = BTreeSet::new();
        for user in donjon_local_files::names_in(&users)? {
            claimed.extend(Account::uploads_in(&users.join(user))?.into_keys());
        }
        trees
            .iter()
            .filter(|tree| !claimed.contains(tree))
            .try_for_each(|it| self.launcher.trees.remove(*it))
    }
}
