//! An inode.

use rustix::io::Errno;

use crate::{Contents, Entries, Kind, Number, ROOT, Result, Time};

#[derive(Clone)]
pub struct Node {
    pub body: Body,
    /// The permissions, without the type.
    pub mode: u16,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    /// How many entries lead to it.
    pub names: u32,
    /// It has never had a name, and may yet get one.
    pub(crate) awaits_name: bool,
    /// What keeps it in memory without a name.
    pub(crate) references: u64,
}

#[derive(Clone)]
pub enum Body {
    File(Contents),
    Directory(Directory),
    Symlink(Box<[u8]>),
    Fifo,
    Socket,
}

#[derive(Clone)]
pub struct Directory {
    pub parent: Number,
    pub entries: Entries,
    pub subdirectories: u32,
}

impl Node {
    pub(crate) fn new(kind: &Kind, mode: u16, time: Time) -> Self {
        let body = match kind {
            Kind::File => Body::File(Contents::default()),
            Kind::Directory => {
                let entries = Entries::default();
                Body::Directory(Directory { parent: ROOT, entries, subdirectories: 0 })
            }
            Kind::Symlink(target) => Body::Symlink(target[..].into()),
            Kind::Fifo => Body::Fifo,
            Kind::Socket => Body::Socket,
        };
        let (mode, [accessed, modified, changed]) = (mode & 0o7777, [time; 3]);
        Self { body, mode, accessed, modified, changed, names: 0, awaits_name: true, references: 0 }
    }

    pub(crate) fn kind(&self) -> Kind {
        match &self.body {
            Body::File(_) => Kind::File,
            Body::Directory(_) => Kind::Directory,
            Body::Symlink(target) => Kind::Symlink(target.to_vec().into()),
            Body::Fifo => Kind::Fifo,
            Body::Socket => Kind::Socket,
        }
    }

    /// Whether a replay would have it. A file that is open and deleted is not.
    pub fn is_journalled(&self) -> bool {
        self.names > 0 || self.awaits_name
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory(_))
    }

    pub fn directory(&self) -> Result<&Directory> {
        match &self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Errno::NOTDIR),
        }
    }

    pub fn contents(&self) -> Result<&Contents> {
        match &self.body {
            Body::File(contents) => Ok(contents),
            Body::Directory(_) => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    pub(crate) fn touch(&mut self, time: Time) {
        (self.modified, self.changed) = (time, time);
    }
}
