//! The memory that a caller and an enclave share. The peer may change any of it at any time.

use std::cell::UnsafeCell;
use std::io;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering, compiler_fence};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// The size of each queue. It is a power of two, so that the counts can wrap.
pub const CAPACITY: usize = 128 << 10;
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

#[repr(C)]
pub struct RingMemory {
    /// Set by the enclave before it sends anything this way.
    pub accepted: AtomicU32,
    pub to_enclave: ByteQueue,
    pub to_caller: ByteQueue,
}

/// The bytes that travel in one direction.
#[repr(C)]
pub struct ByteQueue {
    pub writer: QueueEnd,
    pub reader: QueueEnd,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

#[repr(C)]
pub struct QueueEnd {
    /// How many bytes this end has written or read so far.
    pub count: PaddedWord,
    /// Not zero while this end sleeps, and has to be woken.
    pub sleeps: PaddedWord,
    /// The processor that this end last ran on.
    pub processor: PaddedWord,
}

/// A word with cache lines of its own. It takes two, because processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct PaddedWord(pub AtomicU32);

impl ByteQueue {
    pub fn write(&self, position: u32, bytes: &[u8]) {
        let (start, first) = split(position, bytes.len());
        let base = self.bytes.get().cast::<u8>();
        // SAFETY: `split` keeps both pieces within the array, to which no reference exists.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), base.add(start), first);
            ptr::copy_nonoverlapping(bytes.as_ptr().add(first), base, bytes.len() - first);
        }
    }

    /// Copies out once. Only the copy is ever looked at.
    pub fn read(&self, position: u32, copy: &mut [u8]) {
        let (start, first) = split(position, copy.len());
        let base = self.bytes.get().cast::<u8>();
        // SAFETY: `split` keeps both pieces within the array, and together they fill `copy`. A peer
        // that writes meanwhile only changes which bytes are copied.
        unsafe {
            ptr::copy_nonoverlapping(base.add(start), copy.as_mut_ptr(), first);
            ptr::copy_nonoverlapping(base, copy.as_mut_ptr().add(first), copy.len() - first);
        }
        compiler_fence(Ordering::SeqCst);
    }
}

/// Where `length` bytes start, and how many of them fit before the array's end.
fn split(position: u32, length: usize) -> (usize, usize) {
    assert!(length <= CAPACITY);
    let start = position as usize % CAPACITY;
    (start, length.min(CAPACITY - start))
}

pub struct RingMapping(NonNull<RingMemory>);

// SAFETY: a mapping belongs to the process, so any thread may use or unmap it.
unsafe impl Send for RingMapping {}
// SAFETY: the memory is reached only through atomics, and through the copies of `ByteQueue`.
unsafe impl Sync for RingMapping {}

impl RingMapping {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file =
            fs::memfd_create("donjon-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<RingMemory>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::of(std::os::fd::AsFd::as_fd(&file))?, file))
    }

    /// Refuses a file that can shrink, or that is made of huge pages. The peer could take pages of
    /// such a file away, and touching a missing page is a crash.
    pub fn of(file: BorrowedFd) -> io::Result<Self> {
        let size = size_of::<RingMemory>();
        let is_sound = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fs::fstatfs(file)?.f_type == TMPFS_MAGIC
            && fs::fstat(file)?.st_size == size as i64;
        if !is_sound {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an address that is free.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(start.cast()).map(Self).ok_or(io::ErrorKind::OutOfMemory.into())
    }
}

impl Deref for RingMapping {
    type Target = RingMemory;

    fn deref(&self) -> &RingMemory {
        // SAFETY: the memory stays mapped until the drop, and any bytes are a valid `RingMemory`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for RingMapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `of` made, and no borrow of it is left.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<RingMemory>()) };
    }
}
