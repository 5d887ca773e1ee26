//! The attributes that a caller gives.

use cryptoki_sys::*;

use crate::Result;

pub struct Template<'a>(pub Vec<(CK_ATTRIBUTE_TYPE, &'a [u8])>);

impl<'a> Template<'a> {
    pub fn bytes(&self, attribute: CK_ATTRIBUTE_TYPE) -> Option<&'a [u8]> {
        self.0.iter().find(|(given, _)| *given == attribute).map(|(_, value)| *value)
    }

    /// An empty label or id is as good as none.
    pub fn name(&self, attribute: CK_ATTRIBUTE_TYPE) -> Option<&'a [u8]> {
        self.bytes(attribute).filter(|value| !value.is_empty())
    }

    pub fn required(&self, attribute: CK_ATTRIBUTE_TYPE) -> Result<&'a [u8]> {
        self.bytes(attribute).ok_or(CKR_TEMPLATE_INCOMPLETE)
    }

    /// A big number, without leading zeros.
    pub fn integer(&self, attribute: CK_ATTRIBUTE_TYPE) -> Result<&'a [u8]> {
        let bytes = self.required(attribute)?;
        Ok(&bytes[bytes.iter().take_while(|byte| **byte == 0).count()..])
    }

    pub fn number(&self, attribute: CK_ATTRIBUTE_TYPE) -> Result<CK_ULONG> {
        let bytes = self.required(attribute)?.try_into();
        bytes.map(CK_ULONG::from_ne_bytes).map_err(|_| CKR_ATTRIBUTE_VALUE_INVALID)
    }

    pub fn flag(&self, attribute: CK_ATTRIBUTE_TYPE) -> Result<Option<bool>> {
        match self.bytes(attribute) {
            None => Ok(None),
            Some([value]) => Ok(Some(*value != CK_FALSE)),
            Some(_) => Err(CKR_ATTRIBUTE_VALUE_INVALID),
        }
    }

    pub fn allows(&self, mechanism: CK_MECHANISM_TYPE) -> bool {
        let listed = self.bytes(CKA_ALLOWED_MECHANISMS).unwrap_or_default();
        listed.chunks(size_of_val(&mechanism)).any(|it| it == mechanism.to_ne_bytes())
    }
}
