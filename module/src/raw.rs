//! The types of `donjon_value.h` and `donjon_module.h`, which say what each field means.

use std::ffi::c_int;

pub const NULL: u32 = 0;
pub const BOOL: u32 = 1;
pub const INT: u32 = 2;
pub const FLOAT: u32 = 3;
pub const TEXT: u32 = 4;
pub const BYTES: u32 = 5;
pub const LIST: u32 = 6;
pub const MAP: u32 = 7;
pub const BIG: u32 = 8;
pub const BIG_NEGATIVE: u32 = 9;
pub const ATOM: u32 = 10;
pub const TUPLE: u32 = 11;
pub const TERM: u32 = 12;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Value {
    pub kind: u32,
    pub length: usize,
    /// The union: an integer, the bits of a float, or an address.
    pub word: u64,
}

impl Value {
    pub const NULL: Self = Self::scalar(NULL, 0);

    pub const fn scalar(kind: u32, word: u64) -> Self {
        Self { kind, length: 0, word }
    }

    pub fn view<T>(kind: u32, start: *const T, length: usize) -> Self {
        Self { kind, length, word: start.expose_provenance() as u64 }
    }

    /// # Safety
    /// Unless `count` is zero, the value points to so many `T`, which outlive the result.
    pub unsafe fn contents<'a, T>(&self, count: usize) -> &'a [T] {
        // SAFETY: by the contract above.
        unsafe { slice(std::ptr::with_exposed_provenance(self.word as usize), count) }
    }
}

/// Like `slice::from_raw_parts`, but an empty array may be at any address, as in C.
///
/// # Safety
/// Unless `count` is zero, `start` points to so many `T`, which outlive the result.
pub unsafe fn slice<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: by the contract above.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

#[repr(C)]
pub struct Services {
    pub give: unsafe extern "C" fn(*mut Call, *const Value) -> c_int,
    pub give_buffer: unsafe extern "C" fn(*mut Call, usize) -> *mut u8,
    pub fail: unsafe extern "C" fn(*mut Call, *const u8, usize),
    pub log: unsafe extern "C" fn(*mut Call, *const u8, usize),
    pub get: unsafe extern "C" fn(*mut Call, *const u8, usize, *mut Value) -> c_int,
    pub put: unsafe extern "C" fn(*mut Call, *const u8, usize, *const Value) -> c_int,
    pub remove: unsafe extern "C" fn(*mut Call, *const u8, usize) -> c_int,
}

#[repr(C)]
pub struct Call {
    pub services: &'static Services,
    pub arguments: *const Value,
    pub count: usize,
}

pub type Function = unsafe extern "C" fn(*mut Call) -> c_int;
