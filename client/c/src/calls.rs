//! Connecting, deploying and calling.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use donjon_c_values::raw;
use donjon_client::{Options, Proof, Value};

use crate::boundary::{
    ApiError, CArray, CText, ClientHandle, OutParameter, OwnedValue, Result, lock, map, null,
    status,
};

/// A `donjon_options`.
#[repr(C)]
struct RawOptions {
    token: CText,
    address: CText,
    policy_file: CText,
    simulated_host: CText,
    passphrase: CText,
    timeout_ms: u32,
    as_owner: bool,
    reserved: [usize; 8],
}

impl RawOptions {
    fn options(&self, name: &CText) -> Result<Options> {
        if self.reserved.iter().any(|word| *word != 0) {
            return Err(ApiError::misuse(
                "an option is unknown to this libdonjon; zero the whole of donjon_options first",
            ));
        }
        let mut options = match (self.token.optional("the token")?, self.as_owner) {
            (Some(_), true) => return Err(ApiError::misuse("the owner needs no token")),
            (Some(token), false) => Options::with_token(token),
            (None, true) => Options::as_owner(name.required("the name")?),
            (None, false) => Options::as_caller(name.required("the name")?),
        };
        if let Some(address) = self.address.optional("the address")? {
            options = options.at(address);
        }
        if let Some(path) = self.policy_file.bytes() {
            options = options.policy(OsStr::from_bytes(path));
        }
        if let Some(key) = self.simulated_host.optional("the host's key")? {
            let unfit = |error| ApiError::misuse(format!("the host's key: {error}"));
            options = options.trust_simulated(key.trim().parse().map_err(unfit)?);
        }
        if let Some(passphrase) = self.passphrase.optional("the passphrase")? {
            options = options.passphrase(passphrase);
        }
        if self.timeout_ms > 0 {
            options = options.timeout(Duration::from_millis(self.timeout_ms.into()));
        }
        Ok(options)
    }
}

#[unsafe(no_mangle)]
extern "C" fn donjon_connect(
    name: CText,
    given: Option<&RawOptions>,
    client: OutParameter<ClientHandle>,
) -> c_int {
    client.fill(|| {
        let options = match given {
            _ if !client.is_wanted() => return Err(null("the place for the client")),
            Some(given) => given.options(&name)?,
            None => Options::as_caller(name.required("the name")?),
        };
        Ok(options.connect()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn donjon_close(client: Option<Box<ClientHandle>>) {
    drop(client);
}

#[unsafe(no_mangle)]
extern "C" fn donjon_identity(
    client: Option<&ClientHandle>,
    out: OutParameter<OwnedValue>,
) -> c_int {
    out.fill(|| {
        let attested = lock(client)?.attested()?;
        let identity = attested.identity;
        Ok(map([
            ("name", identity.name.map_or(Value::Null, |name| name.as_str().into())),
            ("kind", Value::Text(identity.kind.to_string())),
            ("owner", Value::Text(identity.owner.to_string())),
            ("measurement", Value::Bytes(attested.measurement)),
            ("pinned", Value::Bool(identity.pin.is_some())),
            ("hardware", Value::Bool(matches!(attested.proof, Proof::Hardware(_)))),
        ]))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_deploy(
    client: Option<&ClientHandle>,
    files: CArray<CText>,
    count: usize,
) -> c_int {
    status(|| {
        // SAFETY: by the header's contract, `count` is the length of `files`.
        let files = unsafe { files.slice(count, "the list of files") }?;
        let paths = files.iter().map(|file| file.bytes().map(OsStr::from_bytes));
        let paths = paths.collect::<Option<Vec<_>>>().ok_or_else(|| null("a file's path"))?;
        Ok(lock(client)?.deploy(&paths)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn donjon_checkpoint(client: Option<&ClientHandle>) -> c_int {
    status(|| Ok(lock(client)?.checkpoint()?))
}

/// # Safety
/// `count` is the length that C gave.
unsafe fn copy(arguments: &CArray<raw::Value>, count: usize) -> Result<Vec<Value>> {
    // SAFETY: the caller promises the length, and the crate's contract covers what each value
    // points to.
    match unsafe { donjon_c_values::copy(&raw::Value::view(raw::LIST, arguments.0, count)) } {
        Ok(Value::List(arguments)) => Ok(arguments),
        Ok(_) => unreachable!("a list is copied as a list"),
        Err(fault) => Err(ApiError::misuse(fault)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_invoke(
    client: Option<&ClientHandle>,
    function: CText,
    arguments: CArray<raw::Value>,
    count: usize,
    result: OutParameter<OwnedValue>,
) -> c_int {
    result.fill(|| {
        // SAFETY: by the header's contract, `count` is the length of `arguments`.
        let arguments = unsafe { copy(&arguments, count) }?;
        Ok(lock(client)?.call(function.required("the function")?, arguments)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_invoke_with_receipt(
    client: Option<&ClientHandle>,
    function: CText,
    arguments: CArray<raw::Value>,
    count: usize,
    result: OutParameter<OwnedValue>,
    receipt: OutParameter<OwnedValue>,
) -> c_int {
    receipt.clear();
    result.fill(|| {
        // SAFETY: by the header's contract, `count` is the length of `arguments`.
        let arguments = unsafe { copy(&arguments, count) }?;
        let function = function.required("the function")?;
        let (value, document) = lock(client)?.call_with_receipt(function, arguments)?;
        receipt.give(Value::Text(document.to_json()));
        Ok(value)
    })
}
