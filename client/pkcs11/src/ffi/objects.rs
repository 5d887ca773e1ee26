//! Finding, reading, making and destroying objects.

use cryptoki_sys::*;

use super::memory::{Buffer, Out, mechanism, slice, template};
use crate::{create, module, search};

type Session = CK_SESSION_HANDLE;
type Handle = CK_OBJECT_HANDLE;
type Attributes = *mut CK_ATTRIBUTE;

entry_points! {
    fn C_FindObjectsInit(session: Session, attributes: Attributes, count: CK_ULONG) {
        // SAFETY: PKCS#11's contract.
        search::begin(session, &unsafe { template(attributes, count) }?)
    }

    fn C_FindObjects(session: Session, handles: *mut Handle, most: CK_ULONG, count: *mut CK_ULONG) {
        let mut module = module::lock()?;
        let found = module.session(session)?.found.as_mut().ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
        if handles.is_null() {
            return Err(CKR_ARGUMENTS_BAD);
        }
        // SAFETY: PKCS#11's contract, by which there is room for `most`.
        let output = unsafe {
            Out::new(count)?.put(most)?;
            Buffer::new(handles, count)?
        };
        output.fill(&found.take(most as usize).collect::<Vec<_>>())
    }

    fn C_FindObjectsFinal(session: Session) {
        let found = module::lock()?.session(session)?.found.take();
        found.map(drop).ok_or(CKR_OPERATION_NOT_INITIALIZED)
    }

    fn C_GetAttributeValue(session: Session, handle: Handle, wanted: Attributes, count: CK_ULONG) {
        let object = module::lock()?.object(session, handle)?;
        let mut result = Ok(());
        // SAFETY: PKCS#11's contract. Only the length is kept.
        for index in 0..unsafe { slice(wanted, count) }?.len() {
            // SAFETY: PKCS#11's contract.
            let (kind, output, length) = unsafe {
                let attribute = wanted.add(index);
                let length = &raw mut (*attribute).ulValueLen;
                let output = Buffer::new((*attribute).pValue.cast(), length)?;
                ((*attribute).type_, output, Out::new(length)?)
            };
            // One attribute's failure does not stop the others.
            if let Err(code) = object.attribute(kind).and_then(|value| output.fill(&value)) {
                length.put(CK_UNAVAILABLE_INFORMATION)?;
                result = result.and(Err(code));
            }
        }
        result
    }

    fn C_SetAttributeValue(session: Session, handle: Handle, given: Attributes, count: CK_ULONG) {
        let object = module::lock()?.object(session, handle)?;
        // SAFETY: PKCS#11's contract.
        let is_unchanged = object.matches(&unsafe { template(given, count) }?);
        if is_unchanged { Ok(()) } else { Err(CKR_ACTION_PROHIBITED) }
    }

    fn C_GetObjectSize(session: Session, handle: Handle, size: *mut CK_ULONG) {
        module::lock()?.object(session, handle)?;
        // SAFETY: PKCS#11's contract.
        unsafe { Out::new(size) }?.put(CK_UNAVAILABLE_INFORMATION)
    }

    fn C_CreateObject(session: Session, given: Attributes, count: CK_ULONG, handle: *mut Handle) {
        // SAFETY: PKCS#11's contract.
        let (template, handle) = unsafe { (template(given, count)?, Out::new(handle)?) };
        handle.put(create::import(session, &template)?)
    }

    fn C_DestroyObject(session: Session, handle: Handle) {
        create::destroy(session, handle)
    }

    fn C_GenerateKeyPair(
        session: Session,
        given: *mut CK_MECHANISM,
        public: Attributes,
        public_count: CK_ULONG,
        private: Attributes,
        private_count: CK_ULONG,
        public_handle: *mut Handle,
        private_handle: *mut Handle,
    ) {
        // SAFETY: PKCS#11's contract.
        let (mechanism, public, private, places) = unsafe {
            let places = [Out::new(public_handle)?, Out::new(private_handle)?];
            let (public, private) = (template(public, public_count), template(private, private_count));
            (mechanism(given), public?, private?, places)
        };
        let handles = create::generate(session, mechanism, &public, &private)?;
        places.into_iter().zip(handles).try_for_each(|(place, handle)| place.put(handle))
    }
}
