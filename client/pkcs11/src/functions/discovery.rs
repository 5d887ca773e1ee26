//! Finding the key stores that this user can see.

use std::sync::Arc;

use donjon_protocol::identity::Kind;
use donjon_session::Caller;

use crate::Result;
use crate::model::mechanism::TokenKind;
use crate::state::token::CryptokiToken;
use crate::state::{fork, module};

/// The store that `donjon key` uses by default. It takes the first slot, which clients default to.
const DEFAULT_STORE: &str = "keys";

/// Adds the stores that have appeared, and reads their token files again. A store that can no
/// longer be seen is kept, because this may be a worker that has lost its environment and its
/// privileges.
pub fn discover() -> Result {
    let mut stores: Vec<_> = fork::postponed_during(|| {
        let stores = Caller::visible().into_iter().filter(|it| it.kind == Kind::Keys);
        stores.map(|it| (Caller::find(&it.name).ok().map(Arc::new), it.name)).collect()
    });
    stores.sort_by_key(|(_, name)| (name.as_str() != DEFAULT_STORE, name.to_string()));

    let tokens = &mut module::lock()?.tokens;
    for (found, name) in stores {
        for token_kind in [TokenKind::Classic, TokenKind::Edwards] {
            let (name, found) = (name.clone(), found.clone());
            match tokens.iter_mut().find(|it| it.name == name && it.token_kind == token_kind) {
                Some(known) => _ = known.renew(found),
                None => tokens.push(CryptokiToken::new(name, token_kind, found)),
            }
        }
    }
    Ok(())
}
