//! Replays the journal. A change that names a path becomes the edits that do the same.
//!
//! Later edits name the nodes that such changes made. So the way in which they are numbered here is
//! part of the stored format.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;

use crate::{Change, Edit, Kind, Number, PATH, Place, ROOT, Result, Time, Tree};

/// Applies an edit, and may do more or less.
pub type Apply<'a> = &'a mut dyn FnMut(&mut Tree, Time, Edit) -> Result<()>;

impl Tree {
    /// Hands `apply` the edits of a change. One that names a path has no time, and gets `now`.
    pub fn replay(&mut self, change: Change, now: Time, apply: Apply) -> Result<()> {
        if let Change::Edit(time, edit) = change {
            return apply(self, time, edit);
        }
        match (ByPath { tree: self, now, apply }).change(change) {
            // A change may concern a file that a deployment brings, or a folder that was made
            // unseen. Neither must cost all the rest.
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
            result => result,
        }
    }
}

/// Where something is in the way of a change, it was removed unseen, and so it is removed here.
struct ByPath<'a, 'b> {
    tree: &'a mut Tree,
    now: Time,
    apply: Apply<'b>,
}

impl ByPath<'_, '_> {
    fn change(&mut self, change: Change) -> Result<()> {
        match change {
            Change::Resize(path, length) => {
                let file = self.ensure(self.place(&path)?, Kind::File)?;
                self.edit(Edit::Resize(file, length))
            }
            Change::Write(path, offset, bytes) => {
                let file = self.ensure(self.place(&path)?, Kind::File)?;
                self.edit(Edit::Write(file, offset, bytes))
            }
            Change::Directory(path) => {
                let make = |parent, name| self.ensure(Place::new(parent, name), Kind::Directory);
                names(&path)?.try_fold(ROOT, make).map(drop)
            }
            Change::Rename(from, to) if to.starts_with(&from) || from.starts_with(&to) => Ok(()),
            Change::Rename(from, to) => {
                self.resolve(&from)?;
                let (from, to) = (self.place(&from)?, self.place(&to)?);
                self.remove(to.clone())?;
                self.edit(Edit::Rename(from, to))
            }
            Change::Remove(path) if path == Path::new(PATH) => {
                while let Some(place) = self.first_in(ROOT) {
                    self.remove(place)?;
                }
                Ok(())
            }
            Change::Remove(path) => self.remove(self.place(&path)?),
            // The owner's bits are set, as they are when the folder is restored to real files.
            Change::Mode(path, mode) => {
                let node = self.resolve(&path)?;
                let own = if self.tree.node(node)?.is_directory() { 0o700 } else { 0o600 };
                let mode = Some(mode as u16 | own);
                self.edit(Edit::Attributes { node, mode, accessed: None, modified: None })
            }
            Change::Edit(_, edit) => self.edit(edit),
        }
    }

    fn edit(&mut self, edit: Edit) -> Result<()> {
        (self.apply)(self.tree, self.now, edit)
    }

    fn resolve(&self, path: &Path) -> Result<Number> {
        names(path)?.try_fold(ROOT, |parent, name| {
            self.tree.node(parent)?.directory()?.entries.get(name).ok_or(Errno::NOENT)
        })
    }

    fn place(&self, path: &Path) -> Result<Place> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::NOENT)?;
        Ok(Place::new(self.resolve(parent)?, name.as_bytes()))
    }

    /// The file or directory at this place, which is made if need be.
    fn ensure(&mut self, place: Place, kind: Kind) -> Result<Number> {
        let is_directory = matches!(kind, Kind::Directory);
        if let Some(number) = self.tree.find(&place)? {
            let node = self.tree.node(number)?;
            if if is_directory { node.is_directory() } else { node.contents().is_ok() } {
                return Ok(number);
            }
            self.remove(place.clone())?;
        }
        let number = self.tree.next_number();
        self.edit(Edit::Create(number, kind, if is_directory { 0o755 } else { 0o644 }))?;
        self.edit(Edit::Link(number, place))?;
        Ok(number)
    }

    /// Removes whatever is at this place, with all that is in it.
    fn remove(&mut self, place: Place) -> Result<()> {
        let mut descent = vec![place];
        while let Some(place) = descent.pop() {
            let Some(number) = self.tree.find(&place)? else { continue };
            match self.first_in(number) {
                Some(inner) => descent.extend([place, inner]),
                None => self.edit(Edit::Unlink(place))?,
            }
        }
        Ok(())
    }

    fn first_in(&self, number: Number) -> Option<Place> {
        let (_, name, _) =
            self.tree.node(number).ok()?.directory().ok()?.entries.after(0).next()?;
        Some(Place::new(number, name))
    }
}

fn names(path: &Path) -> Result<impl Iterator<Item = &[u8]>> {
    Ok(path.strip_prefix(PATH).map_err(|_| Errno::NOENT)?.iter().map(OsStrExt::as_bytes))
}
