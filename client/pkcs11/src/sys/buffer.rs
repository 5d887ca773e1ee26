//! The caller's memory for a result whose length varies.

use cryptoki_sys::*;

use crate::Result;

/// A place for a result of any length, as in section 5.2 of PKCS#11. A caller that gives no buffer
/// asks for the length. One whose buffer is too short is told the length too.
///
/// No Rust reference to the buffer is made, because the input may be in the same memory.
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
        // SAFETY: the caller of `new` promised that `length` can be written, and it is not null.
        unsafe { self.length.write(length as CK_ULONG) };
        match self.is_query() {
            false if self.capacity < length => Err(CKR_BUFFER_TOO_SMALL),
            query => Ok(!query),
        }
    }

    pub fn fill(&self, items: &[T]) -> Result {
        if self.reserve(items.len())? {
            // SAFETY: the caller of `new` promised room for `capacity` items, and `reserve` has
            // checked that these fit.
            unsafe { self.start.copy_from(items.as_ptr(), items.len()) };
        }
        Ok(())
    }
}
