//! `donjon restore`.
//!
//! The host changes the sealed folder in one step. Until then, the old enclave runs and this
//! machine's record of it stays. What comes after can be repeated.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::backup::{Head, Reader};
use donjon_admin::{Enclave, Opening, cluster, exposure, local_token};
use donjon_host::launcher::Quota;
use donjon_host::resident::restore::{self, Incoming};
use donjon_local_files::{At, credential};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::FaultKind;
use donjon_protocol::grant::Grant;
use donjon_protocol::hosting::{self, Task};
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::session::Request;
use donjon_protocol::state::Mark;
use donjon_protocol::text::Size;
use donjon_session::host_client::HostKind;
use donjon_session::record::{Packed, Place, Record, roster_path};
use donjon_session::{Error, Session};
use minicbor::{Decode, Encode};

use super::unfinished::{self, Unfinished};
use super::upgrade::{tell_of_keys, tell_of_undone_grants};
use super::{announce, booted, check_same_kind};
use crate::commands::{site, status};
use crate::context::Context;
use crate::options::{self, Launch, Remote};
use crate::packing::{self, Bundle};
use crate::terminal::{self, notice};
use crate::{Usage, output, place};

#[derive(clap::Args)]
pub struct Restore {
    /// The enclave, by the name that it had
    pub name: Name,
    /// From `donjon backup`
    file: PathBuf,
    /// Ask neither before replacing the enclave's state, nor before reviving grants
    #[arg(long)]
    force: bool,
    /// Only write the backup's bundle here, for a host that uses `donjon launch`
    #[arg(long, value_name = "BUNDLE", conflicts_with_all = ["on", "listen"])]
    out: Option<PathBuf>,
    /// On this machine, also take connections at this address or socket
    #[arg(long, value_name = "ADDR", conflicts_with = "on")]
    #[arg(value_parser = options::address_or_socket)]
    listen: Option<String>,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    remote: Remote,
}

impl Restore {
    pub fn run(self, context: &Context) -> Result<()> {
        let restored = self.restore(context);
        packing::sweep(context);
        restored
    }

    fn restore(&self, context: &Context) -> Result<()> {
        let (name, path) = (&self.name, &self.file);
        ensure!(
            self.launch.pin.is_none() && self.launch.join.is_none(),
            Usage("a restore takes neither --pin nor --join".into())
        );
        let file = File::open(path).at("read", path)?;
        let (mut backup, head) =
            open_whole(context, &file).with_context(|| path.display().to_string())?;
        let before = Record::load(&context.home, name)?;
        self.check_fit(&head.packed, before.as_ref())?;
        let bundle = self.bundle(context, &head.packed, &mut backup, before.as_ref())?;
        if let Some(out) = &self.out {
            output::spare_private_key(out)?;
            output::keep_apart(Some(out), [path])?;
            bundle.save(out)?;
            notice("once the host has launched it, restore again, with --on in place of --out");
            return Ok(());
        }
        let record = self.record(context, &bundle, before.as_ref())?;
        let has_state = before.is_some_and(|it| it.place != Place::Unknown)
            || restore::has_state(&context.home.enclave(name));
        self.ask(context, &head, &record, has_state)?;

        // What an earlier command has left must be whole, in case this one fails.
        if let Err(error) = unfinished::finish(context, name) {
            notice(format!("{error:#}"));
        }
        let (id, size) = (Nonce::random(), head.summary.size);
        let (label, may_replace) = (bundle.label.digest(), has_state || self.force);
        let is_exposed =
            head.packed.evidence.is_hardware() && !bundle.packed.evidence.is_hardware();
        let mark = head.summary.mark;
        let restoring = Restoring { id, record, mark, is_exposed, is_in_place: false };
        Unfinished::Restore(restoring.clone().into()).save(context, name)?;
        let order = hosting::Restore { id, label, size, may_replace };
        let host = match self.send(context, &restoring.record, &bundle, order, backup) {
            Ok(host) => host,
            // A failure may have come after the change.
            Err(error) => match restoring.ask_host(context, name) {
                Ok(Some(host)) => host,
                Ok(None) => {
                    Unfinished::clear(context, name)?;
                    return Err(error.context("nothing is restored"));
                }
                Err(_) => return Err(error),
            },
        };
        restoring.adopt(context, name, host)?;
        let session = open(context, name)?;
        crate::cluster::settle(context, name)?;
        site::after_start(context, name)?;
        announce(context, name, "is restored", &session)
    }

    /// Whether the backup may take the place of what this machine knows by that name.
    fn check_fit(&self, saved: &Packed, before: Option<&Record>) -> Result<()> {
        let name = &self.name;
        if let Some(other) = saved.identity.name.as_ref().filter(|it| *it != name) {
            bail!("this is a backup of `{other}`, and its state opens under no other name");
        }
        let Some(before) = before else { return Ok(()) };
        ensure!(before.token.is_none(), "`{name}` is somebody else's enclave here");
        let Some(placed) = before.packed.as_ref().filter(|_| before.place != Place::Unknown) else {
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

    /// The backup's own, unless options change it.
    fn bundle(
        &self,
        context: &Context,
        saved: &Packed,
        backup: &mut Reader<&File>,
        before: Option<&Record>,
    ) -> Result<Bundle> {
        let (name, launch, kind) = (&self.name, &self.launch, saved.identity.kind);
        let (identity, hardware) =
            packing::choices(context, kind, Some(name), launch, Some(saved))?;
        if hardware && !saved.evidence.is_hardware() {
            bail!(never_on_hardware());
        }
        ensure!(
            hardware || !saved.evidence.is_hardware() || launch.expose_secrets,
            "the backup was made on hardware, and on a simulated platform the host's root can read \
             all of it, for good; give --expose-secrets if you mean that"
        );
        if hardware {
            exposure::check_never(&context.home, name)?;
        }
        let current = before.and_then(|it| it.packed.as_ref());
        ensure!(
            current.is_none_or(|it| it.evidence.is_hardware() == hardware)
                || !roster_path(&context.home, name).exists(),
            "simulated enclaves and hardware ones cannot share a cluster; first run `donjon expel {name}`"
        );
        let mut bundle = Bundle::read(context, saved, backup.bundle())?;
        let has_new_files = launch.runtime.is_some() || !launch.with.is_empty();
        if has_new_files || (&identity, hardware) != (&saved.identity, saved.evidence.is_hardware())
        {
            bundle = Bundle::make(context, kind, Some(name), launch, Some(saved), None)?;
        }
        // Tokens refuse a bundle that is older than they are.
        bundle.packed.serial = packing::serial_after(current.into_iter().chain([saved]));
        Ok(bundle)
    }

    /// The place and the trust come from the options and from this machine, never from the backup.
    fn record(
        &self,
        context: &Context,
        bundle: &Bundle,
        before: Option<&Record>,
    ) -> Result<Record> {
        let Record { place, trust, .. } = before.cloned().unwrap_or_default();
        let (mut trust, listen) = (self.remote.trust.over(trust)?, self.listen.clone());
        let place = match (place, self.remote.on.clone()) {
            (_, Some(address)) => Place::Served(address),
            (Place::Unknown, None) => Place::Local { listen },
            (Place::Local { listen: earlier }, None) => Place::Local { listen: listen.or(earlier) },
            (_, None) if listen.is_some() => {
                bail!(Usage("--listen is for an enclave on this machine".into()))
            }
            (elsewhere, None) => elsewhere,
        };
        if let Place::Local { .. } = place {
            place::trust_this_host(context, &mut trust)?;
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

    fn ask(&self, context: &Context, head: &Head, record: &Record, has_state: bool) -> Result<()> {
        let (name, summary) = (&self.name, &head.summary);
        let made = jiff::Timestamp::from_second(head.made)?;
        notice(format!("the backup was made at {made}, and has {} of state", Size(summary.size)));
        let mut revived = context.enclave_with(name, record.clone())?.revived_by(summary)?;
        // That one gets a new key.
        revived.retain(|it| it.caller.as_str() != local_token::CALLER || !has_local_token(record));
        if !revived.is_empty() {
            let lines = revived.iter().map(|Grant { caller, permits, .. }| {
                let permits = Vec::from_iter(permits.iter().map(ToString::to_string));
                format!("\n  {caller}: {}", permits.join(" "))
            });
            notice(format!(
                "it revives these grants; `donjon revoke {name} CALLER` ends any that you have \
                 revoked since:{}",
                lines.collect::<String>()
            ));
        }
        match (has_state, revived.is_empty()) {
            (true, _) => self.confirm_replacing(),
            (false, false) => self.confirm(&format!("Restore `{name}` with these grants?")),
            (false, true) => Ok(()),
        }
    }

    fn confirm_replacing(&self) -> Result<()> {
        let name = &self.name;
        notice(format!("the backup replaces the state that `{name}` has now"));
        self.confirm(&format!("Restore `{name}`, and discard that state for good?"))
    }

    fn confirm(&self, question: &str) -> Result<()> {
        if self.force {
            return Ok(());
        }
        ensure!(
            terminal::can_ask(),
            "there is no terminal to ask at; add --force if you mean that"
        );
        terminal::confirm(question)
    }

    /// Has the host put the backup's files in place.
    fn send(
        &self,
        context: &Context,
        record: &Record,
        bundle: &Bundle,
        order: hosting::Restore,
        backup: Reader<&File>,
    ) -> Result<HostKind> {
        let (name, size, mut bar) = (&self.name, order.size, terminal::progress("restoring"));
        let progress = |sent| bar(sent, size);
        let (Place::Served(address) | Place::Connected(address)) = &record.place else {
            let (folder, identity) = (context.home.enclave(name), &bundle.packed.identity);
            let mut incoming = Incoming::begin(&folder, identity, &order, Quota::unlimited())?;
            backup.each_piece(|piece| anyhow::Ok(incoming.add(piece)?), progress)?;
            incoming.finish()?;
            place::stop_here(context, name)?;
            incoming.put_in_place()?;
            return Ok(HostKind::Serve);
        };
        let begin = |order| {
            place::order_with_bundle(context, address, &record.trust, bundle, Task::Restore(order))
        };
        let mut host_client = begin(order.clone())?;
        match host_client.await_go_ahead() {
            Err(Error::Host(fault)) if fault.kind == FaultKind::Taken => {
                self.confirm_replacing()?;
                host_client = begin(hosting::Restore { may_replace: true, ..order })?;
                host_client.await_go_ahead()?;
            }
            other => other?,
        }
        backup.each_piece(|piece| host_client.send_piece(piece), progress)?;
        Ok(place::while_stopping(name, || host_client.end_restore())?)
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
fn open_whole<'a>(context: &Context, mut file: &'a File) -> Result<(Reader<&'a File>, Head)> {
    ensure!(file.metadata()?.is_file(), "a backup is read twice, so it must be a plain file");
    let path = context.home.owner_key();
    ensure!(
        credential::exists(&path),
        "a backup opens only with its owner's key; put that at {}",
        path.display()
    );
    let key = context.owner_key()?;
    let ((backup, head), mut bar) = (Reader::open(file, &key)?, terminal::progress("checking"));
    backup.each_piece(|_| anyhow::Ok(()), |read| bar(read, head.summary.size))?;
    file.rewind()?;
    Ok(Reader::open(file, &key)?)
}

/// The note of a restore that its owner has agreed to.
#[derive(Clone, Encode, Decode)]
pub struct Restoring {
    #[n(0)]
    id: Nonce,
    /// That of the restored enclave.
    #[n(1)]
    pub record: Record,
    #[n(2)]
    mark: Mark,
    /// Whether the owner has let it leave hardware.
    #[n(3)]
    is_exposed: bool,
    /// Whether this machine expects the backup's state by now.
    #[n(4)]
    is_in_place: bool,
}

impl Restoring {
    pub fn resume(self, context: &Context, name: &Name) -> Result<()> {
        if !self.is_in_place {
            let moves = Record::load(&context.home, name)?
                .is_none_or(|it| address_of(&it.place) != address_of(&self.record.place));
            match self.ask_host(context, name) {
                Ok(Some(host)) => self.adopt(context, name, host)?,
                Err(error) if !moves => return Err(error),
                // The old state is where it was.
                _ => return Unfinished::clear(context, name),
            }
        }
        notice(format!("finishing the restore of `{name}`, which was interrupted"));
        open(context, name).map(drop)
    }

    /// `None` if the files are not in place. A host that lies gains nothing: only the backup's
    /// state includes its mark.
    fn ask_host(&self, context: &Context, name: &Name) -> Result<Option<HostKind>> {
        let Self { record, id, .. } = self;
        if let Place::Local { .. } = record.place {
            let folder = context.home.enclave(name);
            restore::tidy(&folder, &Quota::unlimited())?;
            return match restore::confirm(&folder, *id) {
                Err(fault) if fault.kind == FaultKind::Missing => Ok(None),
                other => Ok(other.map(|()| Some(HostKind::Serve))?),
            };
        }
        let host_client = context.host_client(&record.address(&context.home, name)?)?;
        Ok(host_client.restored(&context.owner_key()?, record.trust.simulated_host, name, *id)?)
    }

    /// From here on this machine expects the backup's bundle and state, and no other.
    fn adopt(mut self, context: &Context, name: &Name, host: HostKind) -> Result<()> {
        if let Some(address) = address_of(&self.record.place).cloned() {
            self.record.place = match host {
                HostKind::Serve => Place::Served(address),
                HostKind::Launch => Place::Connected(address),
            };
        }
        let has_moved = |it: &Record| address_of(&it.place) != address_of(&self.record.place);
        if let Some(before) = Record::load(&context.home, name)?.filter(has_moved)
            && let Err(error) = stop_left_behind(&context.impatient(), name, before)
        {
            notice(format!("`{name}` may still run where it was: {error:#}"));
        }
        match self.is_exposed {
            true => exposure::allow(&context.home, name)?,
            false => exposure::withdraw(&context.home, name)?,
        }
        cluster::expect_backup(context, name)?;
        context.enclave_with(name, self.record.clone())?.expect_backup(&self.mark)?;
        self.record.save(&context.home, name)?;
        Unfinished::Restore(Self { is_in_place: true, ..self }.into()).save(context, name)
    }
}

fn stop_left_behind(context: &Context, name: &Name, before: Record) -> Result<()> {
    if before.place == Place::Unknown || place::is_stopped(context, name, &before)? {
        return Ok(());
    }
    // Two addresses may lead to one host, where the enclave is locked by now.
    if address_of(&before.place).is_some() {
        context.enclave_with(name, before.clone())?.open(Opening::Never)?;
    }
    place::stop(context, name, &before)
}

fn address_of(place: &Place) -> Option<&String> {
    match place {
        Place::Served(address) | Place::Connected(address) => Some(address),
        Place::Local { .. } | Place::Unknown => None,
    }
}

/// Gives the restored state its key, and boots the workload.
fn open(context: &Context, name: &Name) -> Result<Session> {
    let mut enclave = context.enclave(name)?;
    let record = enclave.record.clone();
    if place::is_stopped(context, name, &record)? {
        let bundle = Bundle::again(context, name, super::packed_here(name, &record)?)?;
        // Nothing is served before the grants are put right.
        let _core = place::launch_core(context, name, &record, &bundle)?;
        open_and_renew(context, &mut enclave)?;
        place::stop(context, name, &record)?;
        place::launch(context, name, &record, &bundle)?;
    }
    open_and_renew(context, &mut enclave)?;
    // A machine that is new to the cluster has only now heard of it.
    cluster::expect_backup(context, name)?;
    Unfinished::clear(context, name)?;
    tell_of_undone_grants(&enclave.restoration);
    let (mut session, _) = booted(&mut enclave, Opening::Always).with_context(|| {
        format!("the state of `{name}` is restored, but its workload is not up")
    })?;
    status::note_release(context, name, &session.report()?);
    if !session.attested().identity.kind.runs_code() {
        tell_of_keys(context, name, &session.keys()?)?;
    }
    Ok(session)
}

fn has_local_token(record: &Record) -> bool {
    let is_lua = record.packed.as_ref().is_some_and(|it| it.identity.kind == Kind::Lua);
    is_lua || matches!(record.place, Place::Local { .. })
}

/// The backup's local token may have been lost with its machine, so its grant passes to a new one.
fn open_and_renew(context: &Context, enclave: &mut Enclave) -> Result<()> {
    let (mut session, home) = (enclave.open(Opening::Always)?, &context.home);
    let own = local_token::read(home, &enclave.name).and_then(|it| Some(it.key?.public_key()));
    let granted =
        session.grants()?.into_iter().find(|it| it.caller.as_str() == local_token::CALLER);
    let is_lost = |it: &Grant| has_local_token(&enclave.record) && Some(it.key) != own;
    let Some(grant) = granted.filter(is_lost) else { return Ok(()) };
    let secret = Secret::random();
    session.command(Request::Grant(Grant { key: secret.public_key(), ..grant }))?;
    enclave.confirm(&mut session, false)?;
    let token = enclave.token(&session, Some(secret)).to_text();
    Ok(donjon_local_files::replace(&local_token::path(home, &enclave.name), token.as_bytes())?)
}
