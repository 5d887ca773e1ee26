//! The entry points that a token of this kind has no use for.

use std::ffi::c_void;

use cryptoki_sys::*;

use super::{AttributePtr, BytePtr};

macro_rules! refuse {
    ($code:ident: $($name:ident($($kind:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($(_: $kind),*) -> CK_RV {
            super::catch_panics(|| crate::state::module::lock().and(Err($code)))
        }
    )*};
}

/// A handle or a length.
type Ulong = CK_ULONG;
type UlongPtr = *mut CK_ULONG;
type MechanismPtr = *mut CK_MECHANISM;

refuse! {
    CKR_FUNCTION_NOT_SUPPORTED:
    C_InitToken(Ulong, BytePtr, Ulong, BytePtr);
    C_InitPIN(Ulong, BytePtr, Ulong);
    C_SetPIN(Ulong, BytePtr, Ulong, BytePtr, Ulong);
    C_GetOperationState(Ulong, BytePtr, UlongPtr);
    C_SetOperationState(Ulong, BytePtr, Ulong, Ulong, Ulong);
    C_CopyObject(Ulong, Ulong, AttributePtr, Ulong, UlongPtr);
    C_EncryptUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_EncryptFinal(Ulong, BytePtr, UlongPtr);
    C_DecryptUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_DecryptFinal(Ulong, BytePtr, UlongPtr);
    C_DigestKey(Ulong, Ulong);
    C_SignRecoverInit(Ulong, MechanismPtr, Ulong);
    C_SignRecover(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_VerifyRecoverInit(Ulong, MechanismPtr, Ulong);
    C_VerifyRecover(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_DigestEncryptUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_DecryptDigestUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_SignEncryptUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_DecryptVerifyUpdate(Ulong, BytePtr, Ulong, BytePtr, UlongPtr);
    C_GenerateKey(Ulong, MechanismPtr, AttributePtr, Ulong, UlongPtr);
    C_WrapKey(Ulong, MechanismPtr, Ulong, Ulong, BytePtr, UlongPtr);
    C_UnwrapKey(Ulong, MechanismPtr, Ulong, BytePtr, Ulong, AttributePtr, Ulong, UlongPtr);
    C_DeriveKey(Ulong, MechanismPtr, Ulong, AttributePtr, Ulong, UlongPtr);
    C_WaitForSlotEvent(Ulong, UlongPtr, *mut c_void);
}

refuse! {
    CKR_RANDOM_SEED_NOT_SUPPORTED:
    C_SeedRandom(Ulong, BytePtr, Ulong);
}

refuse! {
    CKR_FUNCTION_NOT_PARALLEL:
    C_GetFunctionStatus(Ulong);
    C_CancelFunction(Ulong);
}
