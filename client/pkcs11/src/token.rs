//! Tokens: where they are found, and who the caller is to each.

use std::sync::Arc;

use cryptoki_sys::*;
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::keys::KeyType;
use donjon_session::Caller;

use crate::ffi::process::explain;
use crate::store::{self, Pool};
use crate::{Result, fork, module};

/// The store that `donjon key` uses by default. It takes the first slot, as clients' default.
const DEFAULT_STORE: &str = "keys";
const TOKEN_PREFIX: &str = "donjon-token:";
/// What Debian's engine keeps of a PIN from a URI, a file or a prompt.
const ENGINE_PIN_LIMIT: usize = 32;

/// A store is two tokens, since one Ed25519 key makes OpenSSL's engine fail for all beside it.
#[derive(Clone, Copy, PartialEq)]
pub enum Shelf {
    Classic,
    Edwards,
}

impl Shelf {
    pub fn of(key_type: KeyType) -> Self {
        if key_type == KeyType::Ed25519 { Self::Edwards } else { Self::Classic }
    }
}

pub struct Token {
    pub name: Name,
    pub shelf: Shelf,
    /// From a token file. With it, no login is needed.
    found: Option<Arc<Caller>>,
    /// From the PIN. It goes before `found`.
    given: Option<Arc<Caller>>,
    logged_in: bool,
    pub pool: Pool,
}

impl Token {
    pub fn caller(&self) -> Result<&Arc<Caller>> {
        self.given.as_ref().or(self.found.as_ref()).ok_or(CKR_USER_NOT_LOGGED_IN)
    }

    pub fn needs_login(&self) -> bool {
        self.found.is_none()
    }

    pub fn is_logged_in(&self) -> bool {
        self.logged_in
    }

    pub fn allow_new_login(&mut self) {
        self.logged_in = false;
    }

    /// Another owner's store of the same name is not this one.
    fn renew(&mut self, found: Option<Arc<Caller>>) -> bool {
        let is_same =
            |new: &Arc<Caller>| self.found.as_ref().is_none_or(|old| old.has_owner_of(new));
        found.filter(is_same).map(|new| self.found = Some(new)).is_some()
    }

    pub fn enter_child(&mut self) {
        self.pool.reset();
        // A daemon closes the descriptors that it inherits, so a caller must never close its own.
        std::mem::forget((self.found.clone(), self.given.clone()));
    }

    pub fn log_out(&mut self) {
        self.logged_in = false;
        if self.given.take().is_some() {
            self.pool.reset();
        }
    }
}

/// Adds the stores that have appeared, and reads their token files again. What can no longer be
/// seen is kept: this may be a worker that has lost its environment and its privileges.
pub fn discover() -> Result {
    let mut stores: Vec<_> = fork::shielded(|| {
        let stores = Caller::visible().into_iter().filter(|it| it.kind == Kind::Keys);
        stores.map(|it| (Caller::find(&it.name).ok().map(Arc::new), it.name)).collect()
    });
    stores.sort_by_key(|(_, name)| (name.as_str() != DEFAULT_STORE, name.to_string()));

    let tokens = &mut module::lock()?.tokens;
    for (found, name) in stores {
        for shelf in [Shelf::Classic, Shelf::Edwards] {
            let (name, found) = (name.clone(), found.clone());
            match tokens.iter_mut().find(|it| it.name == name && it.shelf == shelf) {
                Some(known) => _ = known.renew(found),
                None => {
                    let pool = Pool::default();
                    tokens.push(Token { name, shelf, found, given: None, logged_in: false, pool });
                }
            }
        }
    }
    Ok(())
}

/// Reads a token's file again, after `failed` could not connect. Gives whom to try instead.
pub fn find_again(slot: CK_SLOT_ID, failed: &Caller) -> Option<Arc<Caller>> {
    let found = fork::shielded(|| Caller::find(failed.name())).ok().map(Arc::new);
    let mut module = module::lock().ok()?;
    let token = module.token(slot).ok()?;
    (token.given.is_none() && token.renew(found)).then(|| token.found.clone())?
}

/// Where a token file was found, clients that insist on a PIN may give any that is not a token.
pub fn log_in(session: CK_SESSION_HANDLE, user: CK_USER_TYPE, pin: &[u8]) -> Result {
    let (name, found) = {
        let mut module = module::lock()?;
        let token = module.token_of(session)?;
        match user {
            CKU_USER if token.logged_in => return Err(CKR_USER_ALREADY_LOGGED_IN),
            CKU_USER => (token.name.clone(), token.found.clone()),
            CKU_CONTEXT_SPECIFIC => return Err(CKR_OPERATION_NOT_INITIALIZED),
            _ => return Err(CKR_USER_TYPE_INVALID),
        }
    };
    let given = match str::from_utf8(pin).ok().filter(|pin| pin.contains(TOKEN_PREFIX)) {
        Some(text) => Some(admit(&name, text)?),
        None if found.is_some() => None,
        None => {
            explain(format_args!(
                "no token file for `{name}` was found, so the PIN must be a token from \
                 `donjon grant`"
            ));
            return Err(CKR_PIN_INCORRECT);
        }
    };
    let mut module = module::lock()?;
    let token = module.token_of(session)?;
    token.logged_in = true;
    if let Some(given) = given {
        token.given = Some(Arc::new(given));
        token.pool.reset();
    }
    Ok(())
}

fn admit(name: &Name, text: &str) -> Result<Caller> {
    if text.len() <= ENGINE_PIN_LIMIT {
        explain("the PIN is a token cut short; give OpenSSL's engine its PIN in openssl.cnf");
        return Err(CKR_PIN_INCORRECT);
    }
    let caller = fork::shielded(|| Caller::with_token(text)).map_err(|error| {
        explain(format_args!("the PIN for `{name}`: {error}"));
        CKR_PIN_INCORRECT
    })?;
    if caller.name() != name {
        explain(format_args!("the PIN is a token for `{}`, not for `{name}`", caller.name()));
        return Err(CKR_PIN_INCORRECT);
    }
    store::check(&caller)?;
    Ok(caller)
}
