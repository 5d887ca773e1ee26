//! Key operations.

use std::ffi::c_int;

use donjon_keyfiles::KeyFile;
use donjon_protocol::keys::KeyInfo;
use donjon_session::Value;

use crate::boundary::{
    ApiError, CArray, CText, ClientHandle, OutParameter, OwnedValue, lock, map, status,
};

const LABEL: &str = "the label";

fn describe(key: KeyInfo) -> Value {
    map([
        ("label", Value::Text(key.label)),
        ("type", Value::Text(key.key_type.to_string())),
        ("generated", Value::Bool(key.generated)),
        ("public_key", Value::Bytes(key.spki.into())),
    ])
}

#[unsafe(no_mangle)]
extern "C" fn donjon_key_generate(
    client: Option<&ClientHandle>,
    label: CText,
    key_type: CText,
    key: OutParameter<OwnedValue>,
) -> c_int {
    key.fill(|| {
        let key_type = key_type.required("the type")?.parse().map_err(ApiError::misuse)?;
        Ok(describe(lock(client)?.generate_key(label.required(LABEL)?, key_type)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_key_import(
    client: Option<&ClientHandle>,
    label: CText,
    file: CArray<u8>,
    length: usize,
    passphrase: CText,
    key: OutParameter<OwnedValue>,
) -> c_int {
    key.fill(|| {
        // SAFETY: by the header's contract, `length` is the length of this array.
        let file = unsafe { file.slice(length, "the file") }?;
        let KeyFile { material, chain, .. } =
            donjon_keyfiles::read_key(file, passphrase.bytes()).map_err(ApiError::other)?;
        Ok(describe(lock(client)?.import_key(label.required(LABEL)?, material, chain)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn donjon_key_describe(
    client: Option<&ClientHandle>,
    label: CText,
    key: OutParameter<OwnedValue>,
) -> c_int {
    key.fill(|| Ok(describe(lock(client)?.key(label.required(LABEL)?)?)))
}

#[unsafe(no_mangle)]
extern "C" fn donjon_key_list(
    client: Option<&ClientHandle>,
    keys: OutParameter<OwnedValue>,
) -> c_int {
    keys.fill(|| Ok(Value::List(lock(client)?.keys()?.into_iter().map(describe).collect())))
}

#[unsafe(no_mangle)]
extern "C" fn donjon_key_delete(client: Option<&ClientHandle>, label: CText) -> c_int {
    status(|| Ok(lock(client)?.delete_key(label.required(LABEL)?).map(drop)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_key_sign(
    client: Option<&ClientHandle>,
    label: CText,
    message: CArray<u8>,
    length: usize,
    signature: OutParameter<OwnedValue>,
) -> c_int {
    signature.fill(|| {
        // SAFETY: by the header's contract, `length` is the length of this array.
        let message = unsafe { message.slice(length, "the message") }?;
        Ok(Value::Bytes(lock(client)?.sign(label.required(LABEL)?, message)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_key_decrypt(
    client: Option<&ClientHandle>,
    label: CText,
    ciphertext: CArray<u8>,
    length: usize,
    plaintext: OutParameter<OwnedValue>,
) -> c_int {
    plaintext.fill(|| {
        // SAFETY: by the header's contract, `length` is the length of this array.
        let ciphertext = unsafe { ciphertext.slice(length, "the ciphertext") }?;
        Ok(lock(client)?.decrypt(label.required(LABEL)?, ciphertext)?)
    })
}
