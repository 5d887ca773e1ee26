//! The attributes by which a template restricts an object. Each restriction is either enforced or
//! refused, and never ignored.

use cryptoki_sys::*;
use donjon_protocol::keys::{KeyType, Mechanism, Usage};

use super::mechanism::{self, Family};
use super::template::Template;
use crate::Result;
use crate::sys::stderr::explain;

pub fn refuse<T>(code: CK_RV, why: &str) -> Result<T> {
    explain(why);
    Err(code)
}

/// Fails for a restriction that no object here can have.
pub fn check(template: &Template) -> Result {
    for (attribute, value) in &template.0 {
        if template.bytes(*attribute) != Some(*value) {
            return refuse(CKR_TEMPLATE_INCONSISTENT, "an attribute is given two values");
        }
    }
    let is_dated =
        |attribute| template.bytes(attribute).is_some_and(|it| it.iter().any(|it| *it != 0));
    let why = if template.flag(CKA_ALWAYS_AUTHENTICATE)? == Some(true) {
        "CKA_ALWAYS_AUTHENTICATE cannot be true: a login holds for every use"
    } else if template.flag(CKA_DESTROYABLE)? == Some(false) {
        "CKA_DESTROYABLE cannot be false: grants decide who may destroy an object"
    } else if is_dated(CKA_START_DATE) || is_dated(CKA_END_DATE) {
        "an object cannot have CKA_START_DATE or CKA_END_DATE: the store's clock is its host's"
    } else {
        return Ok(());
    };
    refuse(CKR_ATTRIBUTE_VALUE_INVALID, why)
}

/// `None` if the templates do not restrict a key of this type.
pub fn usage(key_type: KeyType, private: &Template, public: &Template) -> Result<Option<Usage>> {
    let family = Family::of(key_type);
    let allows = |template: &Template, attribute| -> Result<bool> {
        Ok(template.flag(attribute)? != Some(false))
    };
    let never_decrypts = family != Family::Rsa;
    let mechanisms = allowed_mechanisms(family, private)?;
    if allowed_mechanisms(family, public)?.is_some_and(|own| Some(own) != mechanisms) {
        let why = "the two keys of a pair have one CKA_ALLOWED_MECHANISMS, the private key's";
        return refuse(CKR_TEMPLATE_INCONSISTENT, why);
    }
    let usage = Usage {
        sign: allows(private, CKA_SIGN)?,
        decrypt: allows(private, CKA_DECRYPT)? || never_decrypts,
        verify: allows(public, CKA_VERIFY)?,
        encrypt: allows(public, CKA_ENCRYPT)? || never_decrypts,
        mechanisms,
    };
    Ok((usage != Usage::ANY).then_some(usage))
}

/// Fails if the template of a public key forbids what its stored pair allows.
pub fn check_public_half(key_type: KeyType, stored: &Usage, public: &Template) -> Result {
    let Some(wanted) = usage(key_type, public, public)? else { return Ok(()) };
    if (wanted.verify || !stored.verify)
        && (wanted.encrypt || !stored.encrypt)
        && (wanted.mechanisms.is_none() || wanted.mechanisms == stored.mechanisms)
    {
        return Ok(());
    }
    refuse(CKR_TEMPLATE_INCONSISTENT, "a stored key's uses were set with its private key")
}

/// Tokens use an empty list to mean no restriction. Mechanisms that this module lacks are skipped.
fn allowed_mechanisms(family: Family, template: &Template) -> Result<Option<Vec<Mechanism>>> {
    let Some(listed) = template.name(CKA_ALLOWED_MECHANISMS) else { return Ok(None) };
    let all = || mechanism::for_key(family, &Usage::ANY);
    let allowed: Vec<_> = all().filter(|it| template.allows(it.0)).map(|it| it.1).collect();
    if allowed.is_empty() || !listed.len().is_multiple_of(size_of::<CK_MECHANISM_TYPE>()) {
        let why = "CKA_ALLOWED_MECHANISMS must list a mechanism that the store has for this key";
        return refuse(CKR_ATTRIBUTE_VALUE_INVALID, why);
    }
    Ok((allowed.len() < all().count()).then_some(allowed))
}
