//! Restores an enclave from a backup.
//!
//! The host changes the sealed folder in one step. Until then, the old enclave runs and this
//! machine's record of it stays. What comes after can be repeated.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::backup::{BackupHead, BackupReader};
use donjon_admin::{exposure, local_token};
use donjon_host::launcher::Quota;
use donjon_host::standalone::restore::{self, StagedRestore};
use donjon_local_files::{At, credential};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::grant::Grant;
use donjon_protocol::hosting::{self, Task};
use donjon_protocol::identity::Name;
use donjon_protocol::text::Size;
use donjon_session::Error;
use donjon_session::host_client::HostKind;
use donjon_session::record::{Location, Packed, Record, roster_path};

use super::restoring::{has_local_token, open};
use super::resume;
use super::sweep::sweep;
use super::unfinished::{Restoring, Unfinished};
use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::records::check_same_kind;
use crate::{Owner, UsageError, membership, place, sites};

pub struct RestoreOptions<'a> {
    /// The enclave, by the name that it had.
    pub name: &'a Name,
    pub file: &'a Path,
    /// Whether to ask neither before replacing the enclave's state, nor before reviving grants.
    pub force: bool,
    /// Where these differ from the backup's own bundle, a new one is packed.
    pub launch: &'a LaunchOptions,
    pub host: &'a HostOptions,
}

pub fn restore(owner: &Owner, options: &RestoreOptions) -> Result<()> {
    options.with_backup(owner, |backup| options.put_in_place(owner, backup))
}

/// Only writes the bundle to `out`, for a host that has to launch it before the restore.
pub fn bundle_of_backup(owner: &Owner, options: &RestoreOptions, out: &Path) -> Result<()> {
    options.with_backup(owner, |backup| backup.bundle.save(out))
}

/// A backup that is whole, and may take the place of the enclave of its name.
struct CheckedBackup<'a> {
    backup: BackupReader<&'a File>,
    head: BackupHead,
    bundle: Bundle,
    /// The enclave's record, if this machine has one.
    before: Option<Record>,
}

impl RestoreOptions<'_> {
    fn with_backup(
        &self,
        owner: &Owner,
        work: impl FnOnce(CheckedBackup) -> Result<()>,
    ) -> Result<()> {
        let _turn = owner.turn(self.name)?;
        ensure!(
            self.launch.pin.is_none() && self.launch.join.is_none(),
            UsageError("a restore takes neither --pin nor --join".into())
        );
        let file = File::open(self.file).at("read", self.file)?;
        let done = self.check(owner, &file).and_then(work);
        sweep(owner);
        done
    }

    fn check<'a>(&self, owner: &Owner, file: &'a File) -> Result<CheckedBackup<'a>> {
        let (mut backup, head) =
            open_whole(owner, file).with_context(|| self.file.display().to_string())?;
        let before = Record::load(&owner.home, self.name)?;
        self.check_fit(&head.packed, before.as_ref())?;
        let bundle = self.bundle(owner, &head.packed, &mut backup, before.as_ref())?;
        Ok(CheckedBackup { backup, head, bundle, before })
    }

    fn put_in_place(&self, owner: &Owner, checked: CheckedBackup) -> Result<()> {
        let (name, CheckedBackup { backup, head, bundle, before }) = (self.name, checked);
        let record = self.record(owner, &bundle, before.as_ref())?;
        owner
            .enclave_with(name, record.clone())?
            .check_coordinator()
            .context("nothing is restored; --coordinator names another, or `none`")?;
        let has_state = before.is_some_and(|it| it.place != Location::Unknown)
            || restore::has_state(&owner.home.enclave(name));
        self.ask(owner, &head, &record, has_state)?;

        // What an earlier command has left must be whole, in case this one fails.
        if let Err(error) = resume::finish(owner, name) {
            owner.notice(format!("{error:#}"));
        }
        let (id, size) = (Nonce::random(), head.summary.size);
        let (label, may_replace) = (bundle.label.digest(), has_state || self.force);
        let is_exposed =
            head.packed.evidence.is_hardware() && !bundle.packed.evidence.is_hardware();
        let mark = head.summary.mark;
        let restoring = Restoring { id, record, mark, is_exposed, is_in_place: false };
        Unfinished::Restore(restoring.clone().into()).save(owner, name)?;
        let order = hosting::Restore { id, label, size, may_replace };
        let host = match self.send(owner, &restoring.record, &bundle, order, backup) {
            Ok(host) => host,
            // A failure may have come after the change.
            Err(error) => match restoring.ask_host(owner, name) {
                Ok(Some(host)) => host,
                Ok(None) => {
                    Unfinished::clear(owner, name)?;
                    return Err(error.context("nothing is restored"));
                }
                Err(_) => return Err(error),
            },
        };
        restoring.adopt(owner, name, host)?;
        let session = open(owner, name)?;
        membership::settle(owner, name)?;
        sites::after_start(owner, name)?;
        owner.announce(name, "is restored", &session)
    }

    /// Whether the backup may take the place of what this machine knows by that name.
    fn check_fit(&self, saved: &Packed, before: Option<&Record>) -> Result<()> {
        let name = self.name;
        if let Some(other) = saved.identity.name.as_ref().filter(|it| *it != name) {
            bail!("this is a backup of `{other}`, and its state opens under no other name");
        }
        let Some(before) = before else { return Ok(()) };
        ensure!(before.token.is_none(), "`{name}` is somebody else's enclave here");
        let Some(placed) = before.packed.as_ref().filter(|_| before.place != Location::Unknown)
        else {
            return Ok(());
        };
        check_same_kind(name, placed, saved.identity.kind)?;
        if placed.identity.pin.is_some() {
            bail!(Error::Untrusted(format!(
                "`{name}` is pinned, and takes no state from its owner; first `donjon rm {name}`"
            )));
        }
        if placed.evidence.is_hardware() && !saved.evidence.is_hardware() {
            bail!(never_on_hardware());
        }
        Ok(())
    }

    /// The backup's own, unless options change it. A VM without a launcher cannot be sent a bundle,
    /// so it keeps the one that was last packed for it.
    fn bundle(
        &self,
        owner: &Owner,
        saved: &Packed,
        backup: &mut BackupReader<&File>,
        before: Option<&Record>,
    ) -> Result<Bundle> {
        let (name, launch, kind) = (self.name, self.launch, saved.identity.kind);
        let current = before.and_then(|it| it.packed.as_ref());
        let stays = |it: &Packed| {
            self.host.on.is_none() && launch.platform.is_none_or(|new| new == it.identity.platform)
        };
        let on_disk = current.filter(|it| packing::boots_from_disk(it) && stays(it));
        // A backup from before an enrolment or a move must not undo that.
        let coordinator =
            launch.coordinator.clone().or(current.map(|it| it.identity.coordinator.clone()));
        let launch = &LaunchOptions { from_disk: on_disk.is_some(), coordinator, ..launch.clone() };
        let base = on_disk.unwrap_or(saved);
        let (identity, evidence) = packing::choices(owner, kind, Some(name), launch, Some(base))?;
        let hardware = evidence.is_hardware();
        if hardware && !saved.evidence.is_hardware() {
            bail!(never_on_hardware());
        }
        ensure!(
            hardware || !saved.evidence.is_hardware() || launch.expose_secrets,
            "the backup was made on hardware, and on a simulated platform the host's root can read \
             all of it, for good; give --expose-secrets if you mean that"
        );
        if hardware {
            exposure::check_never(&owner.home, name)?;
        }
        ensure!(
            current.is_none_or(|it| it.evidence.is_hardware() == hardware)
                || !roster_path(&owner.home, name).exists(),
            "simulated enclaves and hardware ones cannot share a cluster; first run `donjon expel {name}`"
        );
        let mut bundle = Bundle::read(owner, saved, backup.bundle())?;
        if let Some(packed) = on_disk {
            check_same_kind(name, packed, kind)?;
            bundle = Bundle::again(owner, name, packed)?;
        }
        let has_new_files =
            launch.runtime.is_some() || launch.with.is_some() || launch.firmware.is_some();
        if has_new_files || (&identity, evidence) != (&base.identity, base.evidence) {
            bundle = Bundle::make(owner, kind, Some(name), launch, Some(base), None)?;
        }
        // Tokens refuse a bundle that is older than they are.
        bundle.packed.serial = packing::serial_after(current.into_iter().chain([saved]));
        Ok(bundle)
    }

    /// The place and the trust come from the options and from this machine, never from the backup.
    fn record(&self, owner: &Owner, bundle: &Bundle, before: Option<&Record>) -> Result<Record> {
        let Record { place, trust, .. } = before.cloned().unwrap_or_default();
        let (mut trust, listen) = (self.host.trust(trust)?, self.host.listen.clone());
        let place = match (place, self.host.on.clone()) {
            (_, Some(address)) => Location::Served(address),
            (Location::Unknown, None) => Location::Local { listen },
            (Location::Local { listen: earlier }, None) => {
                Location::Local { listen: listen.or(earlier) }
            }
            (_, None) if listen.is_some() => {
                bail!(UsageError("--listen is for an enclave on this machine".into()))
            }
            (elsewhere, None) => elsewhere,
        };
        if let Location::Local { .. } = place {
            place::trust_this_host(owner, &mut trust)?;
        }
        if !bundle.packed.evidence.is_hardware() && trust.simulated_host.is_none() {
            bail!(Error::Untrusted(
                "the enclave's evidence will be simulated; to trust that host's root, give \
                 --trust-simulated with what `donjon whoami --host` prints there"
                    .into()
            ));
        }
        Ok(Record { place, trust, packed: Some(bundle.packed.clone()), ..Record::default() })
    }

    fn ask(
        &self,
        owner: &Owner,
        head: &BackupHead,
        record: &Record,
        has_state: bool,
    ) -> Result<()> {
        let (name, summary) = (self.name, &head.summary);
        let made = jiff::Timestamp::from_second(head.made)?;
        owner.notice(format!(
            "the backup was made at {made}, and has {} of state",
            Size(summary.size)
        ));
        let mut revived = owner.enclave_with(name, record.clone())?.revived_by(summary)?;
        // The local token is not revived, for it gets a new key.
        revived.retain(|it| it.caller.as_str() != local_token::CALLER || !has_local_token(record));
        if !revived.is_empty() {
            let lines = revived.iter().map(|Grant { caller, permits, .. }| {
                let permits = Vec::from_iter(permits.iter().map(ToString::to_string));
                format!("\n  {caller}: {}", permits.join(" "))
            });
            owner.notice(format!(
                "it revives these grants; `donjon revoke {name} CALLER` ends any that you have \
                 revoked since:{}",
                lines.collect::<String>()
            ));
        }
        match (has_state, revived.is_empty()) {
            (true, _) => self.confirm_replacing(owner),
            (false, false) => self.confirm(owner, &format!("Restore `{name}` with these grants?")),
            (false, true) => Ok(()),
        }
    }

    fn confirm_replacing(&self, owner: &Owner) -> Result<()> {
        let name = self.name;
        owner.notice(format!("the backup replaces the state that `{name}` has now"));
        self.confirm(owner, &format!("Restore `{name}`, and discard that state for good?"))
    }

    fn confirm(&self, owner: &Owner, question: &str) -> Result<()> {
        if self.force {
            return Ok(());
        }
        ensure!(
            owner.console.can_ask(),
            "there is no terminal to ask at; add --force if you mean that"
        );
        owner.console.confirm(question)
    }

    /// Has the host put the backup's files in place.
    fn send(
        &self,
        owner: &Owner,
        record: &Record,
        bundle: &Bundle,
        order: hosting::Restore,
        backup: BackupReader<&File>,
    ) -> Result<HostKind> {
        let (name, size, mut bar) = (self.name, order.size, owner.console.progress("restoring"));
        let progress = |sent| bar(sent, size);
        let (Location::Served(address) | Location::Connected(address)) = &record.place else {
            let (folder, identity) = (owner.home.enclave(name), &bundle.packed.identity);
            let mut incoming = StagedRestore::begin(&folder, identity, &order, Quota::unlimited())?;
            backup.each_piece(|piece| anyhow::Ok(incoming.add(piece)?), progress)?;
            incoming.finish()?;
            place::stop_here(owner, name)?;
            incoming.put_in_place()?;
            return Ok(HostKind::Serve);
        };
        let begin = |order| {
            place::order_with_bundle(owner, address, &record.trust, bundle, Task::Restore(order))
        };
        let mut host_client = begin(order.clone())?;
        match host_client.await_go_ahead() {
            Err(Error::Host(fault)) if fault.kind == FaultKind::Taken => {
                self.confirm_replacing(owner)?;
                host_client = begin(hosting::Restore { may_replace: true, ..order })?;
                host_client.await_go_ahead()?;
            }
            other => other?,
        }
        backup.each_piece(|piece| host_client.send_piece(piece), progress)?;
        Ok(place::while_stopping(owner, name, || host_client.end_restore())?)
    }
}

fn never_on_hardware() -> Error {
    Error::Untrusted(
        "the backup was made on a simulated platform, whose root could have put anything into it, \
         so it never opens on hardware"
            .into(),
    )
}

/// Reads the file to its end, and then gives it from its start.
fn open_whole<'a>(
    owner: &Owner,
    mut file: &'a File,
) -> Result<(BackupReader<&'a File>, BackupHead)> {
    ensure!(file.metadata()?.is_file(), "a backup is read twice, so it must be a plain file");
    let path = owner.home.owner_key();
    ensure!(
        credential::exists(&path),
        "a backup opens only with its owner's key; put that at {}",
        path.display()
    );
    let key = owner.owner_key()?;
    let ((backup, head), mut bar) =
        (BackupReader::open(file, &key)?, owner.console.progress("checking"));
    backup.each_piece(|_| anyhow::Ok(()), |read| bar(read, head.summary.size))?;
    file.rewind()?;
    Ok(BackupReader::open(file, &key)?)
}
