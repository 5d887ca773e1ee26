//! The data folder's tree, under any order of changes, commits, cleaning and boots.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::fault::Fault;
use donjon_tree::{Commit, Disk, EntryName, FileKind, ROOT, Result, SealedTree, View};

/// The cache is so small that most nodes are read again and again.
pub(crate) const CACHE: usize = 12 << 10;

#[derive(Default)]
pub(crate) struct Files(Mutex<BTreeMap<String, Vec<u8>>>);

impl Disk for Files {
    fn epoch(&self) -> Nonce {
        Nonce::default()
    }

    fn read(&self, file: &str, offset: u64, length: usize) -> std::result::Result<Vec<u8>, Fault> {
        let files = self.0.lock().unwrap();
        let bytes = files.get(file).and_then(|it| it.get(offset as usize..)?.get(..length));
        bytes.map(<[u8]>::to_vec).ok_or_else(|| Fault::state("it is not there"))
    }
}

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

/// The first megabytes of each file in the root.
pub(crate) fn read_all(tree: &mut SealedTree, view: View) -> Result<Model> {
    let (mut model, mut after) = (Model::new(), 0);
    while let entries @ [.., last] = &tree.list(view, ROOT, after)?[..] {
        for entry in entries {
            model.insert(entry.name.clone(), tree.read(view, entry.number, 0, 4 << 20)?.fetch()?);
        }
        after = last.position;
    }
    Ok(model)
}

#[derive(Clone, Default)]
struct Expected {
    live: Model,
    snapshots: Vec<(u32, Model)>,
}

struct Rig {
    tree: SealedTree,
    files: Arc<Files>,
    journal: Vec<Vec<u8>>,
    now: Expected,
    committed: Expected,
}

pub fn check(steps: &[u8]) -> Option<()> {
    let mut rig = Rig::new();
    for step in steps.as_chunks::<4>().0 {
        rig.step(step).unwrap();
    }
    rig.verify();
    // With everything deleted, all but the root's one node is free.
    rig.now.snapshots.drain(..).for_each(|(id, _)| rig.tree.drop_snapshot(id).unwrap());
    for name in std::mem::take(&mut rig.now.live).into_keys() {
        rig.tree.unlink(EntryName { directory: ROOT, name: &name }).unwrap();
    }
    while rig.tree.sweep().unwrap() | rig.tree.drain_snapshot().unwrap() {
        rig.commit(false);
    }
    rig.checkpoint();
    assert!(
        rig.tree.usage().live < 2048
            && rig.tree.usage().inodes <= 1
            && rig.tree.usage().reserved == 0
    );
    Some(())
}

impl Rig {
    fn new() -> Self {
        let (files, journal, now, committed): (Arc<Files>, _, _, _) = Default::default();
        Self { tree: SealedTree::new(files.clone(), CACHE), files, journal, now, committed }
    }

    fn step(&mut self, step: &[u8]) -> Result<()> {
        let [kind, a, b, c] = [0, 1, 2, 3].map(|index| usize::from(step[index]));
        // Long names make a deep tree of few files.
        let name_of = |it: usize| format!("{:0>1$}", it % 64, 100 + it % 64 * 2).into_bytes();
        let (name, Self { tree, now, .. }) = (name_of(a), &mut *self);
        let (place, offset) =
            (EntryName { directory: ROOT, name: &name }, b * b * b % 40_000 + b / 255 * (1 << 20));
        tree.limit_segments(32 << 10);
        if tree.usage().edits > 512 << 10 {
            self.commit(false);
            return self.step(step);
        }
        let Some(file) = tree.find(View::LIVE, place)? else {
            now.live.insert(name.clone(), Vec::new());
            return tree.create(Some(place), FileKind::File, 0o600, &[]).map(drop);
        };
        let (contents, end) = (now.live.get_mut(&name).unwrap(), offset + 1 + c * 40);
        let chosen = now.snapshots.get(b % now.snapshots.len().max(1)).map(|it| it.0);
        if kind % 32 < 16 {
            while tree.trim(file)? {}
        }
        match (kind % 32, chosen) {
            (0..=10, _) => {
                let bytes = vec![kind as u8 | 1; end - offset];
                contents.resize(contents.len().max(end), 0);
                contents[offset..end].copy_from_slice(&bytes);
                tree.write(file, offset as u64, &bytes)?;
            }
            (11..=12, _) => {
                contents.resize(offset, 0);
                tree.resize(file, offset as u64)?;
            }
            (13, _) => {
                contents.iter_mut().take(end).skip(offset).for_each(|byte| *byte = 0);
                tree.punch(file, offset as u64..end as u64)?;
            }
            (14..=15, _) => {
                let reached = tree.reserve(file, 0..end as u64, true)?;
                tree.reserve(file, reached..end as u64, true)?;
            }
            (16, _) => tree.unlink(place).map(|()| _ = now.live.remove(&name))?,
            (17, _) => {
                let moved = now.live.remove(&name).unwrap();
                now.live.insert(name_of(b), moved);
                tree.rename(place, EntryName { directory: ROOT, name: &name_of(b) })?;
            }
            (18, _) if now.snapshots.len() < 4 => {
                now.snapshots.push((tree.take_snapshot()?.id, now.live.clone()))
            }
            (19, Some(id)) => {
                tree.drop_snapshot(id).map(|()| now.snapshots.retain(|it| it.0 != id))?
            }
            (20, Some(id)) if c < 64 => {
                now.snapshots.retain(|it| it.0 <= id);
                now.live = now.snapshots.last().unwrap().1.clone();
                tree.begin_rollback(id)?;
                while self.tree.restore()?.is_some() {
                    self.commit(false);
                }
            }
            (20, Some(id)) if c < 128 => {
                now.live = now.snapshots.iter().find(|it| it.0 == id).unwrap().1.clone();
                tree.begin_revert(id)?;
                let mut progress = donjon_tree::RevertProgress::default();
                while self.tree.revert(&mut progress)?.is_some() {
                    self.commit(false);
                }
            }
            (21..=22, _) => _ = tree.sweep()? | tree.drain_snapshot()?,
            (23..=25, _) => self.commit(c % 2 == 0),
            (26, _) => self.checkpoint(),
            // The host fails these.
            (27, _) => drop(if c % 2 == 0 { tree.checkpoint() } else { tree.commit(true) }),
            (28..=29, _) => self.clean(b)?,
            (30, _) if c < 64 => self.boot()?,
            _ => {}
        }
        Ok(())
    }

    fn commit(&mut self, must_flush: bool) {
        let commit = self.tree.commit(must_flush);
        self.carry_out(&commit);
    }

    fn checkpoint(&mut self) {
        let commit = self.tree.checkpoint();
        self.journal.clear();
        self.carry_out(&commit);
    }

    fn carry_out(&mut self, commit: &Commit) {
        let mut files = self.files.0.lock().unwrap();
        for flush in &commit.flushes {
            let file = files.entry(flush.file.clone()).or_default();
            file.truncate(flush.range.start as usize);
            file.extend_from_slice(self.tree.bytes_to_flush(flush, flush.range.clone()));
            self.tree.confirm_flush(flush);
        }
        self.journal.extend(commit.record.clone());
        self.tree.confirm(commit).iter().for_each(|dead| _ = files.remove(&dead.file));
        self.committed = self.now.clone();
    }

    fn clean(&mut self, choice: usize) -> Result<()> {
        let count = self.tree.candidates().count().max(1);
        let (Some(segment), mut offset) = (self.tree.candidates().nth(choice % count), 0) else {
            return Ok(());
        };
        while let Some(slice) = self.tree.slice_to_clean(segment.number, offset)? {
            offset = self.tree.relocate(slice.objects()?)?;
        }
        Ok(())
    }

    fn boot(&mut self) -> Result<()> {
        let mut names = self.files.0.lock().unwrap().keys().cloned().collect();
        (self.tree, self.now) =
            (SealedTree::new(self.files.clone(), CACHE), self.committed.clone());
        self.tree.replay(self.journal.iter().cloned().map(Ok), &mut names)?;
        self.verify();
        Ok(())
    }

    fn verify(&mut self) {
        assert!(read_all(&mut self.tree, View::LIVE).unwrap() == self.now.live);
        assert!(self.tree.snapshots().map(|it| it.id).eq(self.now.snapshots.iter().map(|it| it.0)));
        for (id, model) in &self.now.snapshots {
            assert!(read_all(&mut self.tree, View(*id)).unwrap() == *model);
        }
    }
}

pub fn random_steps(seed: u8) -> Vec<u8> {
    Vec::from_iter((0..=255).flat_map(|index| Digest::of(&[seed, index]).0))
}

/// Most are short and of few files, since under the sanitizer a long one takes a second. The last
/// makes a deep tree.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |number| {
        let mut steps = random_steps(number)[..256].to_vec();
        steps.iter_mut().skip(1).step_by(4).for_each(|name| *name %= 4);
        steps
    };
    (0..16).map(seed).chain([random_steps(16)[..1024].to_vec()]).collect()
}

/// The records of a few writes and a snapshot.
pub(crate) fn journal() -> Vec<Vec<u8>> {
    let mut rig = Rig::new();
    for step in [[0, 1, 0, 0], [0, 1, 2, 3], [18, 1, 0, 0], [0, 1, 1, 1], [23, 1, 0, 1]] {
        rig.step(&step).unwrap();
    }
    rig.journal
}
