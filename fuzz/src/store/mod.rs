//! The sealed store: its header, root and journals, under a host that tampers with them.
//!
//! An input is a list of changes to a store that was written once. Tables, the audit log and the
//! data folder are journals, whose records are parsed only after what is checked here.

pub(crate) mod host;

use std::sync::{Arc, LazyLock, Mutex};

use donjon_platforms::{LauncherLink, SealingKey};
use donjon_protocol::control::Reply;
use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use donjon_protocol::state::{Mark, StoreKey};
use donjon_store::{Sealed, Store};

use self::host::{Disk, Files, write_at};
use crate::input::Script;
use crate::{accepted, samples};

const SECTOR: usize = 512;

/// A value, and the records of two journals.
type Contents = (u64, [Vec<Vec<u8>>; 2]);

/// Every state that the store has been in, and its files then. The owner has seen the last.
struct History {
    host: Arc<LauncherLink>,
    disk: Arc<Mutex<Disk>>,
    identity: Identity,
    states: Vec<(Contents, Files)>,
    seen: Mark,
}

static HISTORY: LazyLock<History> = LazyLock::new(|| History::write().unwrap());

fn store_key() -> StoreKey {
    StoreKey::derive(&samples::OWNER, &samples::name(), Nonce::default())
}

fn contents(store: &Store) -> Result<Contents, Fault> {
    let records = |name| store.read(name).collect::<Result<_, _>>();
    Ok((store.value("count")?, [records("log")?, records("copy")?]))
}

impl History {
    fn write() -> Result<Self, Fault> {
        let ((host, disk), identity) = (host::start(), samples::identity());
        let state =
            |store: &Store| contents(store).map(|it| (it, disk.lock().unwrap().files.clone()));
        let wrapping = SealingKey::lasting(samples::HOST, None).into();
        let store = Store::create(&host, &identity, &store_key(), Some(&wrapping))?;
        let mut states = vec![state(&store)?];
        for (count, size) in (1u64..).zip([0, 10, 3 * SECTOR]) {
            store.append("log", &vec![1; size])?;
            states.push(state(&store)?);
            let mut draft = store.draft()?;
            draft.push(&encode(&count))?;
            store.commit(|change| {
                change.set("count", &count);
                change.install("copy", draft)
            })?;
            states.push(state(&store)?);
        }
        // The host runs a second copy of the enclave from here.
        store.witness()?;
        let before = disk.lock().unwrap().files.clone();
        let fork = Sealed::find(&host, &identity)?.unwrap().open(store_key().key)?;
        fork.append("log", b"in the fork")?;
        states.push(state(&fork)?);
        disk.lock().unwrap().files = before;

        for size in [2 * SECTOR, 20] {
            store.append("log", &vec![2; size])?;
            states.push(state(&store)?);
        }
        Ok(Self { seen: store.witness()?, host, disk, identity, states })
    }

    fn latest(&self) -> &(Contents, Files) {
        self.states.last().unwrap()
    }

    /// Takes the script's steps, up to a full stop.
    fn tamper(&self, script: &mut Script) -> Option<()> {
        let disk = &mut *self.disk.lock().unwrap();
        loop {
            match script.byte()? {
                b'.' => return Some(()),
                b'o' => disk.files.clone_from(self.earlier(script)?),
                b'l' => {
                    let (ask, lie) = (script.number(1)?, decode(script.bytes()?).ok()?);
                    disk.lies.insert(ask, lie);
                }
                b'r' => _ = disk.files.remove(&pick(&disk.files, script)?),
                step => {
                    let name = pick(&disk.files, script)?;
                    self.edit(step, disk.files.get_mut(&name)?, script)?;
                }
            }
        }
    }

    fn edit(&self, step: u8, file: &mut Vec<u8>, script: &mut Script) -> Option<()> {
        let offset = script.number(2)? % (16 * SECTOR);
        match step {
            b'w' => write_at(file, offset, script.bytes()?),
            b'x' => *file.get_mut(offset)? ^= script.byte()?,
            b't' => file.resize(offset, 0),
            b'z' => write_at(file, offset / SECTOR * SECTOR, &[0; SECTOR]),
            b'c' => {
                let files = self.earlier(script)?;
                let sectors = files[&pick(files, script)?].chunks(SECTOR);
                let sectors: Vec<_> =
                    sectors.skip(script.number(1)?).take(script.number(1)?).collect();
                write_at(file, offset / SECTOR * SECTOR, &sectors.concat());
            }
            // The root's checksum is no secret.
            b's' => {
                let (stored, checksum) = file.split_last_chunk_mut()?;
                *checksum = Digest::of(stored).0;
            }
            _ => return None,
        }
        Some(())
    }

    fn earlier(&self, script: &mut Script) -> Option<&Files> {
        Some(&self.states[script.number(1)? % self.states.len()].1)
    }
}

/// The root, or a journal by its size, since its name is random.
fn pick(files: &Files, script: &mut Script) -> Option<String> {
    let mut names: Vec<_> = files.keys().collect();
    names.sort_by_key(|name| (*name != "root", usize::MAX - files[*name].len()));
    names.get(script.number(1)?.checked_rem(names.len())?).copied().cloned()
}

/// A store that opens holds what it once held, and passes the owner's check only with the latest.
pub fn check(input: &[u8]) -> Option<()> {
    let (history, mut script) = (&*HISTORY, Script(input));
    *history.disk.lock().unwrap() = Disk { files: history.latest().1.clone(), ..Disk::default() };
    history.tamper(&mut script);
    let sealed = accepted(Sealed::find(&history.host, &history.identity))??;
    let key = store_key().key;
    assert!(sealed.unwrap_key(&samples::HOST).is_none_or(|unwrapped| unwrapped.0 == key.0));
    let store = accepted(sealed.open(key))?;
    assert!(sealed.was_sealed_by(&history.identity) && sealed.salt() == store_key().salt);

    // The journals are read again later, by when they may have changed.
    history.tamper(&mut script);
    let found = accepted(contents(&store))?;
    assert!(history.states.iter().any(|(once, _)| *once == found), "{found:?}");
    assert_eq!(store.check(&history.seen).is_ok(), found == history.latest().0);
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let lie = encode(&Reply::Names(vec!["root".into()]));
    let scripts: [&[u8]; 7] = [
        b"",
        b"o\x07",
        b"o\x03c\x01\0\0\x09\x01\0\x02",
        b"z\x01\0\x10",
        b"t\x01\0\x11",
        b"x\0\x40\0\0s\0\0\0.w\x01\0\x1c\x03abc",
        &[b"l\0", &[lie.len() as u8][..], &lie].concat(),
    ];
    scripts.map(Vec::from).into()
}
