//! The newest mark of the sealed state that the owner has seen, by which a rollback is noticed.

use donjon_local_files::{Lock, reserve};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::session::{Answer, Request, Status};
use donjon_protocol::state::Mark;
use donjon_session::{Error, Result, Session};

use super::{Enclave, unless_full};

const MARK: &str = "mark";

impl Enclave {
    pub(super) fn mark(&self) -> Result<Option<Mark>> {
        Ok(reserve::load(&self.home.enclave(&self.name).join(MARK))?)
    }

    pub(super) fn replace_mark(&self, lock: &Lock, mark: &Mark) -> Result<()> {
        Ok(reserve::save(lock, &self.home.enclave(&self.name).join(MARK), mark)?)
    }

    /// Whether it was last seen with an image of Donjon 0.1.0, whose marks have no salt.
    pub fn has_image_of_0_1_0(&self) -> Result<bool> {
        Ok(self.mark()?.is_some_and(|mark| mark.salt.is_none()))
    }

    pub(super) fn ask_status(
        &self,
        session: &mut Session,
        seen: Option<Mark>,
        booted: bool,
    ) -> Result<Status> {
        match session.ask(Request::Status { seen, booted }).map_err(|error| self.explain(error))? {
            Answer::Status(status) => Ok(status),
            _ => Err(Error::unexpected()),
        }
    }

    /// Asks for the status, and stores its mark and the grants as of that mark. If this machine's
    /// disk is full, the mark that was `seen` stays.
    pub(super) fn status(
        &self,
        session: &mut Session,
        seen: Option<Mark>,
        booted: bool,
    ) -> Result<Status> {
        let may_stay = seen.is_some();
        let status = self.check_and_store_mark(session, seen, booted, may_stay)?;
        unless_full(self.note_grants(session, &status).map(drop))?;
        Ok(status)
    }

    fn check_and_store_mark(
        &self,
        session: &mut Session,
        seen: Option<Mark>,
        booted: bool,
        may_stay: bool,
    ) -> Result<Status> {
        let known = self.mark()?;
        // The enclave is asked about the mark that was just read from disk, since that is the mark
        // that its answer will replace. During a restore, no mark is checked.
        let status = self.ask_status(session, seen.and(known.clone()), booted)?;
        let Status::Open { mark: Some(mark), .. } = &status else { return Ok(status) };
        // A stored mark without a salt makes the owner hand out the keys of 0.1.0. So such a mark
        // is stored only in place of another like it.
        let is_early = known.as_ref().is_some_and(|known| known.salt.is_none());
        let mark = &Mark { salt: mark.salt.or((!is_early).then(Nonce::default)), ..mark.clone() };
        if known.as_ref() == Some(mark) {
            return Ok(status);
        }
        // The host can delay an answer while other commands store newer marks, even marks of later
        // boots.
        let lock = donjon_local_files::lock_marks(&self.home)?;
        match self.mark()? {
            Some(newest) if newest.includes(mark) => {}
            Some(newest) if Some(&newest) != known.as_ref() && !mark.includes(&newest) => {
                drop(lock);
                return self.check_and_store_mark(session, Some(newest), booted, may_stay);
            }
            // The enclave has been removed meanwhile.
            None if known.is_some() => {}
            _ => match reserve::save(&lock, &self.home.enclave(&self.name).join(MARK), mark) {
                Err(error) if may_stay && error.is_disk_full() => {}
                saved => saved?,
            },
        }
        Ok(status)
    }

    /// Stores the enclave's present mark, so that a return to an earlier state will be noticed.
    /// Gives the deployments in use.
    pub fn remember(&self, session: &mut Session, booted: bool) -> Result<Vec<u64>> {
        if !self.is_owned() {
            return Ok(Vec::new());
        }
        match self.status(session, self.mark()?, booted)? {
            Status::Open { deployments, .. } => Ok(deployments),
            _ => Err(Error::unexpected()),
        }
    }

    /// [`Enclave::remember`] after a change that must not be rolled back unnoticed.
    pub fn confirm(&self, session: &mut Session, booted: bool) -> Result<Vec<u64>> {
        loop {
            let status = self.check_and_store_mark(session, self.mark()?, booted, false)?;
            let Status::Open { deployments, mark: Some(_), .. } = &status else {
                return Err(Fault::host(
                    "the change is made, but the host takes no more writes, so it could undo this \
                     change unnoticed; repeat the command once it does",
                )
                .into());
            };
            if self.note_grants(session, &status)? {
                return Ok(deployments.clone());
            }
        }
    }

    /// Why the enclave is locked, if it is.
    pub fn why_locked(&mut self) -> Result<Option<String>> {
        let (mut session, _) = self.attest()?;
        Ok(match self.ask_status(&mut session, None, false)? {
            Status::Locked { reason, .. } => Some(reason),
            _ => None,
        })
    }

    /// Why the enclave's changes are not being stored, for as long as that lasts.
    pub fn storage_failure(&self, session: &mut Session) -> Result<Option<Fault>> {
        match self.ask_status(session, None, false)? {
            Status::Open { failure, .. } => Ok(failure),
            _ => Err(Error::unexpected()),
        }
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        match error {
            Error::Enclave(Fault { kind: FaultKind::State, message, .. })
                if !message.contains(';') =>
            {
                let name = &self.name;
                Fault::state(format!(
                    "{message}; put the right sealed folder in place, or accept what is there with \
                     `donjon unlock {name} --restore`"
                ))
                .into()
            }
            other => other,
        }
    }
}
