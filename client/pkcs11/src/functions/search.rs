//! Finding objects. The store looks up a label or an id. Only a search with neither lists all keys.

use cryptoki_sys::*;
use donjon_protocol::keys::{KeyAnswer, KeyInfo, KeyRequest, MAX_ID, MAX_LABEL};

use crate::model::mechanism::TokenKind;
use crate::model::objects::{KeyObject, KnownKey};
use crate::model::template::Template;
use crate::state::module;
use crate::{Result, store};

pub fn begin(session: CK_SESSION_HANDLE, template: &Template) -> Result {
    let (slot, mut keys, is_open) = {
        let mut module = module::lock()?;
        let state = module.session(session)?;
        let (slot, None) = (state.slot, &state.found) else { return Err(CKR_OPERATION_ACTIVE) };
        (slot, module.objects.imported_into(slot), module.token(slot)?.caller().is_ok())
    };
    let could_match = matches!(
        template.number(CKA_CLASS),
        Ok(CKO_PRIVATE_KEY | CKO_PUBLIC_KEY | CKO_CERTIFICATE) | Err(CKR_TEMPLATE_INCOMPLETE)
    );
    if is_open && could_match {
        keys.extend(candidates(slot, template)?.into_iter().map(|key| KnownKey::new(key, None)));
    }
    let found: Vec<KeyObject> =
        keys.iter().flat_map(KnownKey::objects).filter(|it| it.matches(template)).collect();

    let mut module = module::lock()?;
    module.session(session)?;
    let handles: Vec<_> = found.into_iter().map(|it| module.objects.handle(slot, it)).collect();
    module.session(session)?.found = Some(handles.into_iter());
    Ok(())
}

/// The token's keys that have the template's label, or else its id.
pub fn candidates(slot: CK_SLOT_ID, template: &Template) -> Result<Vec<KeyInfo>> {
    let token_kind = module::lock()?.token(slot)?.token_kind;
    let mut keys = match (template.name(CKA_LABEL).map(str::from_utf8), template.name(CKA_ID)) {
        (Some(Ok(label)), _) if label.len() <= MAX_LABEL => describe(slot, label)?,
        (None, id) if id.is_none_or(|id| id.len() <= MAX_ID) => list(slot, id)?,
        _ => Vec::new(),
    };
    keys.retain(|key| TokenKind::of(key.key_type) == token_kind);
    Ok(keys)
}

fn describe(slot: CK_SLOT_ID, label: &str) -> Result<Vec<KeyInfo>> {
    match store::ask(slot, &KeyRequest::Describe(label.into()))? {
        KeyAnswer::Key(key) => Ok(key.into_iter().map(|key| *key).collect()),
        _ => Err(CKR_DEVICE_ERROR),
    }
}

fn list(slot: CK_SLOT_ID, id: Option<&[u8]>) -> Result<Vec<KeyInfo>> {
    let mut all: Vec<KeyInfo> = Vec::new();
    loop {
        let after = all.last().map(|key| key.label.clone());
        let request = KeyRequest::List { id: id.map(|id| id.to_vec().into()), after };
        let KeyAnswer::Page { keys, more } = store::ask(slot, &request)? else {
            return Err(CKR_DEVICE_ERROR);
        };
        let is_last = !more || keys.is_empty();
        all.extend(keys);
        if is_last {
            return Ok(all);
        }
    }
}
