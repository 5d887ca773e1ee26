//! The caller's memory for a result whose length varies.

use cryptoki_sys::*;

use crate::Result;

/// A place for a result of any length, under the convention of section 5.2: without a buffer the
/// caller asks for the length, and is told it too when the buffer is short.
///
/// It makes no reference to the buffer, which may be the input's as well.
pub struct Buffer<T = u8> {
    start: *mut T,
    length: *mut CK_ULONG,
    capacity: usize,
}

impl<T: Copy> Buffer<T> {
    /// # Safety
    /// For as long as the buffer lives, `length` is null or can be written. `start` is null too, or
    /// has room for as many items as `length` says.
    pub unsafe fn new(start: *mut T, length: *mut CK_ULONG) -> Result<Self> {
        if length.is_null() {
            return Err(CKR_ARGUMENTS_BAD);
        }
        // SAFETY: the caller's promise. Without a buffer the length need not have been set.
        let capacity = if start.is_null() { 0 } else { unsafe { length.read() as usize } };
        Ok(Self { start, length, capacity })
    }

    pub fn is_query(&self) -> bool {
        self.start.is_null()
    }

    /// Reports a length. `false` if that was all that the caller asked for.
    pub fn reserve(&self, length: usize) -> Result<bool> {
        // SAFETY: promised to `new`.
        unsafe { self.length.write(length as CK_ULONG) };
        match self.is_query() {
            false if self.capacity < length => Err(CKR_BUFFER_TOO_SMALL),
            query => Ok(!query),
        }
    }

    pub fn fill(&self, items: &[T]) -> Result {
        if self.reserve(items.len())? {
            // SAFETY: promised to `new`, and `reserve` has seen that there is room.
            unsafe { self.start.copy_from(items.as_ptr(), items.len()) };
        }
        Ok(())
    }
}
