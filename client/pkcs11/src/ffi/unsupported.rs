//! The entry points that a token of this kind has no use for.

use std::ffi::c_void;

use cryptoki_sys::*;

macro_rules! refuse {
    ($code:ident: $($name:ident($($kind:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($(_: $kind),*) -> CK_RV {
            super::contain(|| crate::module::lock().and(Err($code)))
        }
    )*};
}

/// A handle or a length.
type Number = CK_ULONG;
type Numbers = *mut CK_ULONG;
type Bytes = *mut CK_BYTE;
type Mechanism = *mut CK_MECHANISM;
type Template = *mut CK_ATTRIBUTE;

refuse! {
    CKR_FUNCTION_NOT_SUPPORTED:
    C_InitToken(Number, Bytes, Number, Bytes);
    C_InitPIN(Number, Bytes, Number);
    C_SetPIN(Number, Bytes, Number, Bytes, Number);
    C_GetOperationState(Number, Bytes, Numbers);
    C_SetOperationState(Number, Bytes, Number, Number, Number);
    C_CopyObject(Number, Number, Template, Number, Numbers);
    C_EncryptUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_EncryptFinal(Number, Bytes, Numbers);
    C_DecryptUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_DecryptFinal(Number, Bytes, Numbers);
    C_DigestKey(Number, Number);
    C_SignRecoverInit(Number, Mechanism, Number);
    C_SignRecover(Number, Bytes, Number, Bytes, Numbers);
    C_VerifyRecoverInit(Number, Mechanism, Number);
    C_VerifyRecover(Number, Bytes, Number, Bytes, Numbers);
    C_DigestEncryptUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_DecryptDigestUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_SignEncryptUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_DecryptVerifyUpdate(Number, Bytes, Number, Bytes, Numbers);
    C_GenerateKey(Number, Mechanism, Template, Number, Numbers);
    C_WrapKey(Number, Mechanism, Number, Number, Bytes, Numbers);
    C_UnwrapKey(Number, Mechanism, Number, Bytes, Number, Template, Number, Numbers);
    C_DeriveKey(Number, Mechanism, Number, Template, Number, Numbers);
    C_WaitForSlotEvent(Number, Numbers, *mut c_void);
}

refuse! {
    CKR_RANDOM_SEED_NOT_SUPPORTED:
    C_SeedRandom(Number, Bytes, Number);
}

refuse! {
    CKR_FUNCTION_NOT_PARALLEL:
    C_GetFunctionStatus(Number);
    C_CancelFunction(Number);
}
