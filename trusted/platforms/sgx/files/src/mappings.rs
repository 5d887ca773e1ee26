//! Shared mappings that can be written to.
//!
//! Under Gramine such a mapping is a copy of the file. Gramine writes the copy back whole, and
//! loads it again at each write to the file, which loses stores. So the workload gets plain memory
//! instead, and this module writes back the pages that have changed.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_c_library::stand_in;
use donjon_core::folder::{BLOCK, Fingerprint, Recorder, despite_mode, fingerprint, moved_path};
use libc::{MAP_FAILED, PROT_READ, PROT_WRITE, off_t, size_t};
use parking_lot::Mutex;

use crate::observer::{is_observed, is_watched, observe_anyway};
use crate::{checked, errno, returned, sealing};

type PageBytes = [u8; BLOCK];

static EXIST: AtomicBool = AtomicBool::new(false);
/// The addresses of all mappings. They have a lock of their own because an allocator may unmap
/// memory while any lock is held, and so must not wait for the recorder.
static ADDRESSES: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

pub fn exist() -> bool {
    EXIST.load(Relaxed)
}

fn overlap<T: Ord + Copy>(one: &Range<T>, other: &Range<T>) -> Range<T> {
    one.start.max(other.start)..one.end.min(other.end)
}

fn pages_at(start: *mut c_void, size: size_t) -> Range<usize> {
    start.addr()..start.addr().saturating_add(size).saturating_add(BLOCK - 1) / BLOCK * BLOCK
}

/// The pages at these addresses, if one of them belongs to a mapping of ours.
fn ours(start: *mut c_void, size: size_t) -> Option<Range<usize>> {
    let pages = pages_at(start, size);
    let meets = || ADDRESSES.lock().iter().any(|it| !overlap(it, &pages).is_empty());
    (exist() && is_observed() && start.addr().is_multiple_of(BLOCK) && meets()).then_some(pages)
}

/// The memory stays readable and writable for as long as the mapping is in [`Mappings`].
pub struct FileMapping {
    start: usize,
    offset: u64,
    /// The fingerprint of each page when it was last written back, if that is known.
    fingerprints: Vec<Option<Fingerprint>>,
    file: Arc<File>,
    /// `None` once the file has lost its name.
    path: Option<PathBuf>,
}

impl FileMapping {
    pub fn is_of(&self, path: &Path) -> bool {
        self.path.as_deref() == Some(path)
    }

    fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.fingerprints.len() * BLOCK
    }

    fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + self.addresses().len() as u64
    }

    fn page(&self, number: usize) -> PageBytes {
        // SAFETY: the page is mapped and readable. A store that races with this copy changes the
        // fingerprint, so the next write-back picks it up.
        unsafe { ((self.start + number * BLOCK) as *const PageBytes).read() }
    }

    /// Copies bytes that were written to the file into the mapping, as far as it covers them.
    fn copy_in(&mut self, offset: u64, bytes: &[u8]) {
        let shown = overlap(&self.offsets(), &(offset..offset + bytes.len() as u64));
        if shown.is_empty() {
            return;
        }
        let (from, to) = ((shown.start - self.offset) as usize, (shown.end - self.offset) as usize);
        let bytes = &bytes[(shown.start - offset) as usize..][..to - from];
        // SAFETY: `from..to` lies within the mapping, which is writable, and `bytes` is a copy
        // outside it.
        unsafe { ((self.start + from) as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        self.fingerprints[from / BLOCK..to.div_ceil(BLOCK)].fill(None);
    }
}

pub struct Mappings(Vec<FileMapping>);

impl Mappings {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    fn publish_addresses(&self) {
        *ADDRESSES.lock() = self.0.iter().map(FileMapping::addresses).collect();
        EXIST.store(!self.0.is_empty(), Relaxed);
    }

    fn add(&mut self, path: &Path, file: File, pages: Range<usize>, offset: u64) -> io::Result<()> {
        let fingerprints = vec![Some(fingerprint(&[0; BLOCK])); pages.len() / BLOCK];
        let (file, path) = (Arc::new(file), Some(path.into()));
        let mut mapping = FileMapping { start: pages.start, offset, fingerprints, file, path };
        let end = mapping.offsets().end.min(mapping.file.metadata()?.len());
        for (number, offset) in (offset..end).step_by(BLOCK).enumerate() {
            let mut page = [0; BLOCK];
            mapping.file.read_at(&mut page, offset)?;
            // A page of zeros is not written to, so that it need take no memory.
            if page != [0; BLOCK] {
                mapping.copy_in(offset, &page);
                mapping.fingerprints[number] = Some(fingerprint(&page));
            }
        }
        self.0.push(mapping);
        self.publish_addresses();
        Ok(())
    }

    /// Writes back and forgets the pages at these addresses.
    fn remove(&mut self, recorder: &mut Recorder, pages: &Range<usize>) {
        for edge in [pages.start, pages.end] {
            let cut = self.0.iter_mut().find(|it| it.start < edge && edge < it.addresses().end);
            let rest = cut.map(|mapping| FileMapping {
                start: edge,
                offset: mapping.offset + (edge - mapping.start) as u64,
                fingerprints: mapping.fingerprints.split_off((edge - mapping.start) / BLOCK),
                file: mapping.file.clone(),
                path: mapping.path.clone(),
            });
            self.0.extend(rest);
        }
        self.write_back(recorder, |it| pages.contains(&it.start));
        self.0.retain(|it| !pages.contains(&it.start));
        self.publish_addresses();
    }

    pub fn write_back(&mut self, recorder: &mut Recorder, chosen: impl Fn(&FileMapping) -> bool) {
        for index in 0..self.0.len() {
            if chosen(&self.0[index]) {
                self.write_back_pages(recorder, index, &(0..usize::MAX));
            }
        }
    }

    /// Errors are ignored: the file is in memory, and nothing is read or written beyond its end.
    fn write_back_pages(&mut self, recorder: &mut Recorder, index: usize, pages: &Range<usize>) {
        let FileMapping { start, offset, ref file, ref path, .. } = self.0[index];
        let (file, path) = (file.clone(), path.clone());
        let length = file.metadata().map_or(0, |it| it.len());
        for address in overlap(&self.0[index].addresses(), pages).step_by(BLOCK) {
            let (number, at) = ((address - start) / BLOCK, offset + (address - start) as u64);
            let size = length.saturating_sub(at).min(BLOCK as u64) as usize;
            if size == 0 {
                break;
            }
            let page = self.0[index].page(number);
            let found = Some(fingerprint(&page));
            if std::mem::replace(&mut self.0[index].fingerprints[number], found) == found {
                continue;
            }
            let mut before = [0; BLOCK];
            let _ = file.read_at(&mut before, at).and(file.write_all_at(&page[..size], at));
            let Some(path) = &path else { continue };
            recorder.touch(path, at..at + size as u64);
            // Byte by byte, for another mapping may have stores of its own in this page.
            for (_, other) in self.of(path).filter(|(other, _)| *other != index) {
                let stored = (0..size).filter(|byte| page[*byte] != before[*byte]);
                stored.for_each(|byte| other.copy_in(at + byte as u64, &page[byte..=byte]));
            }
        }
    }

    fn of(&mut self, path: &Path) -> impl Iterator<Item = (usize, &mut FileMapping)> {
        self.0.iter_mut().enumerate().filter(move |(_, mapping)| mapping.is_of(path))
    }

    /// Updates the mappings after these bytes of the file have been written or cut off.
    pub fn reload(&mut self, path: &Path, range: Range<u64>) {
        for (_, mapping) in self.of(path) {
            let range = overlap(&mapping.offsets(), &range);
            for offset in range.clone().step_by(BLOCK) {
                let bytes = &mut [0; BLOCK][..BLOCK.min((range.end - offset) as usize)];
                let _ = mapping.file.read_at(bytes, offset);
                mapping.copy_in(offset, bytes);
            }
        }
    }

    pub fn removed(&mut self, path: &Path) {
        self.of(path).for_each(|(_, mapping)| mapping.path = None);
    }

    pub fn renamed(&mut self, from: &Path, to: &Path) {
        let paths = self.0.iter_mut().filter_map(|mapping| mapping.path.as_mut());
        paths.for_each(|path| *path = moved_path(path, from, to));
    }
}

/// Has Gramine write back the mappings that were made without the stand-ins.
pub fn flush_gramines_own() {
    let listed = std::fs::read("/proc/self/maps").unwrap_or_default();
    for line in String::from_utf8_lossy(&listed).lines() {
        let Some((addresses, _)) = line.split_once(" rw-s ") else { continue };
        let mut edges = addresses.split('-').flat_map(|it| usize::from_str_radix(it, 16));
        if let (Some(start), Some(end)) = (edges.next(), edges.next()) {
            // SAFETY: `msync` changes no memory, and Gramine checks that the range is mapped.
            unsafe { libc::syscall(libc::SYS_msync, start, end - start, libc::MS_SYNC) };
        }
    }
}

stand_in! {
    fn mmap | mmap64(
        at: *mut c_void, size: size_t, protection: c_int, flags: c_int, file: c_int, offset: off_t
    ) -> *mut c_void => |real| {
        // SAFETY: `mmap` replaces memory only with `MAP_FIXED`, where the caller asked for that.
        let map_as_asked = || unsafe { real(at, size, protection, flags, file, offset) };
        if let Some(pages) = (flags & libc::MAP_FIXED != 0).then(|| ours(at, size)).flatten() {
            observe_anyway(|it| it.mappings.remove(it.recorder, &pages));
        }
        let is_shared = flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED;
        if !is_shared || protection & PROT_WRITE == 0 || !is_watched(file) {
            return map_as_asked();
        }
        let mapped = observe_anyway(|observer| {
            let Some(open) = observer.file(file) else {
                return checked(map_as_asked() as isize);
            };
            if open.flags & libc::O_ACCMODE != libc::O_RDWR {
                return errno(libc::EACCES);
            } else if offset < 0 || !(offset as usize).is_multiple_of(BLOCK) {
                return errno(libc::EINVAL);
            }
            observer.mappings.write_back(observer.recorder, |it| it.is_of(&open.path));
            let reopen = |path: &Path| File::options().read(true).write(true).open(path);
            let own = despite_mode(&open.path, reopen)?;
            let placement = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
            let flags = placement | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the address, size and placement are the caller's, so this replaces no more
            // memory than the caller's own mapping would have.
            let memory = unsafe { real(at, size, protection | PROT_READ, flags, -1, 0) };
            let start = checked(memory as isize)?;
            let pages = pages_at(memory, size);
            let added = observer.mappings.add(&open.path, own, pages, offset as u64);
            // SAFETY: the memory has just been mapped, and after a failure nobody else knows of it.
            added.map(|()| start).inspect_err(|_| _ = unsafe { libc::munmap(memory, size) })
        });
        match returned(mapped) {
            -1 => MAP_FAILED,
            start => start as *mut c_void,
        }
    }
}

stand_in! {
    fn munmap(at: *mut c_void, size: size_t) -> c_int => |real| {
        if let Some(pages) = ours(at, size) {
            observe_anyway(|it| it.mappings.remove(it.recorder, &pages));
        }
        // SAFETY: the caller gives up the range, and no mapping of ours covers it any more.
        unsafe { real(at, size) }
    }
}

stand_in! {
    fn msync(at: *mut c_void, size: size_t, flags: c_int) -> c_int => |real| {
        // SAFETY: `msync` unmaps nothing, and the kernel checks that the range is mapped.
        let sync_with = |flags| unsafe { real(at, size, flags) };
        let synced = match ours(at, size) {
            Some(pages) => sealing::sync_after(|observer| {
                for index in 0..observer.mappings.0.len() {
                    observer.mappings.write_back_pages(observer.recorder, index, &pages);
                }
            }),
            None if is_observed() => checked(sync_with(flags & !libc::MS_INVALIDATE))
                .and_then(|_| sealing::sync_after(|observer| observer.recorder.survey_next())),
            None => return sync_with(flags),
        };
        returned(synced.map(|()| 0))
    }
}

stand_in! {
    /// A mapping of ours stays readable and writable, as on SGX, where protections do not change.
    fn mprotect(at: *mut c_void, size: size_t, protection: c_int) -> c_int => |real| {
        let kept = if ours(at, size).is_some() { PROT_READ | PROT_WRITE } else { 0 };
        // SAFETY: the range is the caller's, and loses no access that the caller did not give up.
        unsafe { real(at, size, protection | kept) }
    }
}

stand_in! {
    /// `MADV_DONTNEED` turns plain memory into zeros, which must not happen to a file's pages.
    fn madvise(at: *mut c_void, size: size_t, advice: c_int) -> c_int => |real| {
        // SAFETY: no mapping of ours is in the range, so the advice affects only the caller's
        // memory.
        ours(at, size).map_or_else(|| unsafe { real(at, size, advice) }, |_| 0)
    }
}
