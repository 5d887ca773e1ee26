//! The kernel's requests, on one thread.
//!
//! What is left out here, the kernel asks for once and then does itself or refuses: locks,
//! `flush`, `access`, `copy_file_range` and extended attributes.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use donjon_protocol::fault::{Fault, FaultKind};
use donjon_tree::{Body, Edit, Kind, MAX_NAME, Node, Number, PAGE, Place, Result, Time, Tree};
use fuser::{
    BsdFileFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::MutexGuard;
use rustix::fs::{self, FallocateFlags};
use rustix::io::Errno;

use crate::Shared;
use crate::files::Files;
use crate::provided::is_provided;

/// The workload's user and group, which own every file.
const OWNER: u32 = 1000;
/// The kernel makes each change itself or is told of it, so what it has cached stays true.
const TTL: Duration = Duration::from_secs(365 * 24 * 3600);
const OPENED: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE.union(FopenFlags::FOPEN_NOFLUSH);
const MAX_TRANSFER: u32 = 1 << 20;
const SEEK_DATA: i32 = 3;

pub struct Server(pub Arc<Shared>);

/// Sends the error, or else what the last expression sends.
macro_rules! answer {
    ($reply:ident, $result:expr, $value:pat => $send:expr) => {
        match $result {
            Ok($value) => $send,
            Err(errno) => $reply.error(fuser::Errno::from_i32(Errno::raw_os_error(errno))),
        }
    };
}

impl Server {
    fn files(&self) -> MutexGuard<'_, Files> {
        self.0.files.lock()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Files) -> Result<T>) -> Result<T> {
        self.0.backlog.admit().map_err(errno_of)?;
        change(&mut self.files())
    }

    /// Works on a failing disk too. Nothing can be made then, so the backlog stays bounded.
    fn delete<T>(&self, delete: impl FnOnce(&mut Files) -> Result<T>) -> Result<T> {
        self.0.backlog.wait_for_room();
        delete(&mut self.files())
    }

    fn make(&self, place: Option<Place>, kind: Kind, mode: u32) -> Result<FileAttr> {
        self.change(|files| {
            let number = files.create(place, kind, mode as u16)?;
            hand_over(files, number)
        })
    }

    fn sync(&self, reply: ReplyEmpty) {
        self.0.backlog.when_sealed(|result| done(reply, result.map_err(errno_of)));
    }
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // An older kernel is only slower without these.
        let _ = config.set_max_write(MAX_TRANSFER);
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        let _ = config.add_capabilities(InitFlags::FUSE_CACHE_SYMLINKS);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let files = &mut *self.files();
        let found = files.find(&place(parent, name)).and_then(|found| match found {
            Some(number) => hand_over(files, number),
            // Number 0 says that there is none, and unlike an error it is cached.
            None => Ok(attributes(0, files.tree().node(parent.0)?)),
        });
        entry(reply, found);
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.files().release(node.0, lookups);
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let found = self.files().tree().node(node.0).map(|it| attributes(node.0, it));
        answer!(reply, found, it => reply.attr(&TTL, &it));
    }

    fn setattr(
        &self,
        _: &Request,
        INodeNo(node): INodeNo,
        mode: Option<u32>,
        user: Option<u32>,
        group: Option<u32>,
        length: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let now = Time::now();
        let [accessed, modified] = [accessed, modified].map(|time| match time? {
            TimeOrNow::SpecificTime(time) => Some(time.into()),
            TimeOrNow::Now => Some(now),
        });
        let mut edits = Vec::from_iter(length.map(|length| Edit::Resize(node, length)));
        if length.is_none() || mode.is_some() || accessed.or(modified).is_some() {
            edits.push(Edit::Attributes {
                node,
                mode: mode.map(|it| it as u16),
                accessed,
                modified,
            });
        }
        let set = |files: &mut Files| {
            files.edit(edits)?;
            Ok(attributes(node, files.tree().node(node)?))
        };
        let has_pages = |it: &Node| it.contents().is_ok_and(|it| it.page_count() > 0);
        let empties = length == Some(0) && self.files().tree().node(node).is_ok_and(has_pages);
        let result = match [user, group].into_iter().flatten().all(|id| id == OWNER) {
            false => Err(Errno::PERM),
            true if empties => self.delete(set),
            true => self.change(set),
        };
        answer!(reply, result, it => reply.attr(&TTL, &it));
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        let files = self.files();
        let target = files.tree().node(node.0).and_then(|node| match &node.body {
            Body::Symlink(target) => Ok(target),
            _ => Err(Errno::INVAL),
        });
        answer!(reply, target, it => reply.data(it));
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let kind = match fs::FileType::from_raw_mode(mode) {
            fs::FileType::RegularFile => Ok(Kind::File),
            fs::FileType::Fifo => Ok(Kind::Fifo),
            fs::FileType::Socket => Ok(Kind::Socket),
            _ => Err(Errno::PERM),
        };
        entry(reply, kind.and_then(|kind| self.make(Some(place(parent, name)), kind, mode)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        entry(reply, self.make(Some(place(parent, name)), Kind::Directory, mode));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let kind = Kind::Symlink(target.as_os_str().as_bytes().to_vec().into());
        entry(reply, self.make(Some(place(parent, name)), kind, 0o777));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        created(reply, self.make(Some(place(parent, name)), Kind::File, mode));
    }

    fn tmpfile(
        &self,
        _: &Request,
        _: INodeNo,
        mode: u32,
        _umask: u32,
        _flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        created(reply, self.make(None, Kind::File, mode));
    }

    fn link(&self, _: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let linked = self.change(|files| {
            files.link(node.0, place(parent, name))?;
            hand_over(files, node.0)
        });
        entry(reply, linked);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        done(reply, self.delete(|files| files.remove(place(parent, name))));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (place(parent, name), place(new_parent, new_name));
        let flags = fs::RenameFlags::from_bits_retain(flags.bits());
        done(reply, self.change(|files| files.rename(from, to, flags)));
    }

    fn open(&self, _: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match is_provided(node.0) && flags.acc_mode() != OpenAccMode::O_RDONLY {
            true => reply.error(fuser::Errno::EROFS),
            false => reply.opened(FileHandle(0), OPENED),
        }
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (files, range) = (self.files(), offset..offset.saturating_add(size.into()));
        let contents = files.tree().node(node.0).and_then(Node::contents);
        let pieces = contents.map(|it| Vec::from_iter(it.read(range).map(IoSlice::new)));
        answer!(reply, pieces, it => reply.data_vectored(&it));
    }

    fn write(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let bytes = &bytes[..bytes.len().min(MAX_TRANSFER as usize)];
        let written =
            self.change(|it| it.edit([Edit::Write(node.0, offset, bytes.to_vec().into())]));
        answer!(reply, written, () => reply.written(bytes.len() as u32));
    }

    fn fallocate(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (end, flags) =
            (offset.saturating_add(length), FallocateFlags::from_bits_retain(mode as u32));
        done(reply, self.change(|files| files.allocate(node.0, offset, end, flags)));
    }

    /// The kernel asks only for `SEEK_DATA` and `SEEK_HOLE`.
    fn lseek(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let found = self.files().tree().node(node.0).and_then(Node::contents).and_then(|file| {
            let offset = u64::try_from(offset).map_err(|_| Errno::NXIO)?;
            let found =
                if whence == SEEK_DATA { file.next_data(offset) } else { file.next_hole(offset) };
            found.ok_or(Errno::NXIO)
        });
        answer!(reply, found, it => reply.offset(it as i64));
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(reply);
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(reply);
    }

    fn syncfs(&self, _: &Request, _: INodeNo, reply: ReplyEmpty) {
        self.sync(reply);
    }

    fn readdir(
        &self,
        _: &Request,
        directory: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.files().list(directory.0, after, |position, name, number, node| {
            !reply.add(INodeNo(number), position, file_type(node), OsStr::from_bytes(name))
        });
        answer!(reply, listed, () => reply.ok());
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let space = self.0.host.space().unwrap_or(u64::MAX);
        let files = self.files();
        let (free, tree) = (files.free().min(space), files.tree());
        let (blocks, nodes) = (free / PAGE, free / Tree::FILE_COST);
        let (all_blocks, all_nodes) =
            ((tree.used() + free) / PAGE, tree.nodes().len() as u64 + nodes);
        let page = PAGE as u32;
        reply.statfs(all_blocks, blocks, blocks, all_nodes, nodes, page, MAX_NAME as u32, page);
    }
}

fn place(parent: INodeNo, name: &OsStr) -> Place {
    Place::new(parent.0, name.as_bytes())
}

fn errno_of(fault: Fault) -> Errno {
    if fault.kind == FaultKind::Limit { Errno::NOSPC } else { Errno::IO }
}

/// For a reply that the kernel counts as a lookup.
fn hand_over(files: &mut Files, number: Number) -> Result<FileAttr> {
    Ok(attributes(number, files.retain(number)?))
}

fn done(reply: ReplyEmpty, result: Result<()>) {
    answer!(reply, result, () => reply.ok());
}

/// No number is used twice in one mount, so there is only one generation.
fn entry(reply: ReplyEntry, result: Result<FileAttr>) {
    answer!(reply, result, it => reply.entry(&TTL, &it, Generation(0)));
}

fn created(reply: ReplyCreate, result: Result<FileAttr>) {
    answer!(reply, result, it => reply.created(&TTL, &it, Generation(0), FileHandle(0), OPENED));
}

fn file_type(node: &Node) -> FileType {
    match node.body {
        Body::File(_) => FileType::RegularFile,
        Body::Directory(_) => FileType::Directory,
        Body::Symlink(_) => FileType::Symlink,
        Body::Fifo => FileType::NamedPipe,
        Body::Socket => FileType::Socket,
    }
}

fn attributes(number: Number, node: &Node) -> FileAttr {
    let (size, pages) = match &node.body {
        Body::File(contents) => (contents.length(), contents.page_count()),
        Body::Directory(_) => (PAGE, 0),
        Body::Symlink(target) => (target.len() as u64, 0),
        Body::Fifo | Body::Socket => (0, 0),
    };
    let nlink = match &node.body {
        Body::Directory(directory) if node.names > 0 => 2 + directory.subdirectories,
        _ if is_provided(number) => 1,
        _ => node.names,
    };
    FileAttr {
        ino: INodeNo(number),
        size,
        blocks: pages * (PAGE / 512),
        atime: node.accessed.into(),
        mtime: node.modified.into(),
        ctime: node.changed.into(),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(node),
        perm: node.mode,
        nlink,
        uid: OWNER,
        gid: OWNER,
        rdev: 0,
        blksize: PAGE as u32,
        flags: 0,
    }
}
