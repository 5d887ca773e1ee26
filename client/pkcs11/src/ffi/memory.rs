//! The caller's pointers, as Rust values.
//!
//! Each constructor is unsafe for the same reason: a pointer that is not null must be what PKCS#11
//! says it is, for as long as the call lasts. Null pointers are refused here.

use std::ffi::c_void;

use cryptoki_sys::*;

use crate::Result;
use crate::model::mechanism::{CheckedMechanism, Parameter};
use crate::model::template::Template;

pub unsafe fn slice<'a, T>(start: *const T, count: CK_ULONG) -> Result<&'a [T]> {
    match count as usize {
        0 => Ok(&[]),
        count if start.is_null() || count > isize::MAX as usize / size_of::<T>() => {
            Err(CKR_ARGUMENTS_BAD)
        }
        // SAFETY: the caller's promise.
        count => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// A place for one result.
pub struct OutPointer<T>(*mut T);

impl<T> OutPointer<T> {
    pub unsafe fn new(place: *mut T) -> Result<Self> {
        if place.is_null() { Err(CKR_ARGUMENTS_BAD) } else { Ok(Self(place)) }
    }

    pub fn put(self, value: T) -> Result {
        // SAFETY: the caller of `new` promised that the place can be written, and it is not null.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

pub unsafe fn template<'a>(start: *const CK_ATTRIBUTE, count: CK_ULONG) -> Result<Template<'a>> {
    // SAFETY: the caller's promise, which covers the values.
    unsafe {
        let value = |it: &CK_ATTRIBUTE| Ok((it.type_, slice(it.pValue.cast(), it.ulValueLen)?));
        slice(start, count)?.iter().map(value).collect::<Result<_>>().map(Template)
    }
}

pub unsafe fn mechanism(given: *const CK_MECHANISM) -> Result<CheckedMechanism> {
    // SAFETY: the caller's promise, which covers the parameter that the mechanism's type names.
    unsafe {
        let given = given.as_ref().ok_or(CKR_ARGUMENTS_BAD)?;
        let invalid = |_| CKR_MECHANISM_PARAM_INVALID;
        let parameter = match given.mechanism {
            _ if given.ulParameterLen == 0 => Parameter::None,
            CKM_RSA_PKCS_OAEP => {
                let oaep: CK_RSA_PKCS_OAEP_PARAMS = structure(given)?;
                let label =
                    slice(oaep.pSourceData.cast(), oaep.ulSourceDataLen).map_err(invalid)?;
                Parameter::Oaep(oaep, label)
            }
            CKM_EDDSA => Parameter::Eddsa(structure(given)?),
            _ => structure(given).map_or(Parameter::Unknown, Parameter::Pss),
        };
        CheckedMechanism::new(given.mechanism, parameter)
    }
}

unsafe fn structure<T>(given: &CK_MECHANISM) -> Result<T> {
    let start: *const c_void = given.pParameter;
    if start.is_null() || given.ulParameterLen as usize != size_of::<T>() {
        return Err(CKR_MECHANISM_PARAM_INVALID);
    }
    // SAFETY: the caller's promise; the structures hold only numbers and raw pointers.
    Ok(unsafe { start.cast::<T>().read_unaligned() })
}
