//! The C interface. Each entry point turns its pointers into values, and hands over to safe code.

#![allow(unsafe_code, non_snake_case)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use cryptoki_sys::*;

use crate::Result;

/// Defines entry points whose bodies give a [`Result`]. No panic leaves them.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> cryptoki_sys::CK_RV {
            crate::ffi::catch_panics(|| $body)
        }
    )*};
}

mod load;
mod memory;
mod objects;
mod operations;
mod slots;
mod unsupported;

use memory::OutPointer;
use objects::*;
use operations::*;
use slots::*;
use unsupported::*;

type SessionHandle = CK_SESSION_HANDLE;
type ObjectHandle = CK_OBJECT_HANDLE;
type BytePtr = *mut CK_BYTE;
type AttributePtr = *mut CK_ATTRIBUTE;

fn catch_panics(body: impl FnOnce() -> Result) -> CK_RV {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(CKR_GENERAL_ERROR)).err().unwrap_or(CKR_OK)
}

macro_rules! function_list {
    ($($name:ident)*) => {
        CK_FUNCTION_LIST { version: crate::functions::info::CRYPTOKI, $($name: Some($name)),* }
    };
}

static FUNCTIONS: CK_FUNCTION_LIST = function_list! {
    C_Initialize C_Finalize C_GetInfo C_GetFunctionList C_GetSlotList C_GetSlotInfo C_GetTokenInfo
    C_GetMechanismList C_GetMechanismInfo C_InitToken C_InitPIN C_SetPIN C_OpenSession
    C_CloseSession C_CloseAllSessions C_GetSessionInfo C_GetOperationState C_SetOperationState
    C_Login C_Logout C_CreateObject C_CopyObject C_DestroyObject C_GetObjectSize
    C_GetAttributeValue C_SetAttributeValue C_FindObjectsInit C_FindObjects C_FindObjectsFinal
    C_EncryptInit C_Encrypt C_EncryptUpdate C_EncryptFinal C_DecryptInit C_Decrypt C_DecryptUpdate
    C_DecryptFinal C_DigestInit C_Digest C_DigestUpdate C_DigestKey C_DigestFinal C_SignInit C_Sign
    C_SignUpdate C_SignFinal C_SignRecoverInit C_SignRecover C_VerifyInit C_Verify C_VerifyUpdate
    C_VerifyFinal C_VerifyRecoverInit C_VerifyRecover C_DigestEncryptUpdate C_DecryptDigestUpdate
    C_SignEncryptUpdate C_DecryptVerifyUpdate C_GenerateKey C_GenerateKeyPair C_WrapKey C_UnwrapKey
    C_DeriveKey C_SeedRandom C_GenerateRandom C_GetFunctionStatus C_CancelFunction
    C_WaitForSlotEvent
};

entry_points! {
    fn C_GetFunctionList(list: *mut *mut CK_FUNCTION_LIST) {
        // SAFETY: PKCS#11's contract, under which the caller only reads the list.
        unsafe { OutPointer::new(list) }?.put((&raw const FUNCTIONS).cast_mut())
    }
}
