//! What the functions of PKCS#11 do, in safe code.

pub mod create;
pub mod crypto;
pub mod discovery;
pub mod info;
pub mod login;
pub mod search;
