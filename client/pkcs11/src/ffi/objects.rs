//! Finding, reading, making and destroying objects.

use cryptoki_sys::*;

use super::memory::{OutPointer, mechanism, slice, template};
use super::{AttributePtr, ObjectHandle, SessionHandle};
use crate::functions::{create, search};
use crate::state::module;
use crate::sys::buffer::Buffer;

entry_points! {
    fn C_FindObjectsInit(session: SessionHandle, attributes: AttributePtr, count: CK_ULONG) {
        // SAFETY: PKCS#11's contract.
        search::begin(session, &unsafe { template(attributes, count) }?)
    }

    fn C_FindObjects(session: SessionHandle, handles: *mut ObjectHandle, most: CK_ULONG, count: *mut CK_ULONG) {
        let mut module = module::lock()?;
        let found = module.session(session)?.found.as_mut().ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
        if handles.is_null() {
            return Err(CKR_ARGUMENTS_BAD);
        }
        // SAFETY: PKCS#11's contract, by which there is room for `most`.
        let output = unsafe {
            OutPointer::new(count)?.put(most)?;
            Buffer::new(handles, count)?
        };
        output.fill(&found.take(most as usize).collect::<Vec<_>>())
    }

    fn C_FindObjectsFinal(session: SessionHandle) {
        let found = module::lock()?.session(session)?.found.take();
        found.map(drop).ok_or(CKR_OPERATION_NOT_INITIALIZED)
    }

    fn C_GetAttributeValue(session: SessionHandle, handle: ObjectHandle, wanted: AttributePtr, count: CK_ULONG) {
        let object = module::lock()?.object(session, handle)?;
        let mut result = Ok(());
        // SAFETY: PKCS#11's contract. Only the length is kept.
        for index in 0..unsafe { slice(wanted, count) }?.len() {
            // SAFETY: PKCS#11's contract.
            let (kind, output, length) = unsafe {
                let attribute = wanted.add(index);
                let length = &raw mut (*attribute).ulValueLen;
                let output = Buffer::new((*attribute).pValue.cast(), length)?;
                ((*attribute).type_, output, OutPointer::new(length)?)
            };
            // One attribute's failure does not stop the others.
            if let Err(code) = object.attribute(kind).and_then(|value| output.fill(&value)) {
                length.put(CK_UNAVAILABLE_INFORMATION)?;
                result = result.and(Err(code));
            }
        }
        result
    }

    fn C_SetAttributeValue(session: SessionHandle, handle: ObjectHandle, given: AttributePtr, count: CK_ULONG) {
        let object = module::lock()?.object(session, handle)?;
        // SAFETY: PKCS#11's contract.
        let is_unchanged = object.matches(&unsafe { template(given, count) }?);
        if is_unchanged { Ok(()) } else { Err(CKR_ACTION_PROHIBITED) }
    }

    fn C_GetObjectSize(session: SessionHandle, handle: ObjectHandle, size: *mut CK_ULONG) {
        module::lock()?.object(session, handle)?;
        // SAFETY: PKCS#11's contract.
        unsafe { OutPointer::new(size) }?.put(CK_UNAVAILABLE_INFORMATION)
    }

    fn C_CreateObject(session: SessionHandle, given: AttributePtr, count: CK_ULONG, handle: *mut ObjectHandle) {
        // SAFETY: PKCS#11's contract.
        let (template, handle) = unsafe { (template(given, count)?, OutPointer::new(handle)?) };
        handle.put(create::import(session, &template)?)
    }

    fn C_DestroyObject(session: SessionHandle, handle: ObjectHandle) {
        create::destroy(session, handle)
    }

    fn C_GenerateKeyPair(
        session: SessionHandle,
        given: *mut CK_MECHANISM,
        public: AttributePtr,
        public_count: CK_ULONG,
        private: AttributePtr,
        private_count: CK_ULONG,
        public_handle: *mut ObjectHandle,
        private_handle: *mut ObjectHandle,
    ) {
        // SAFETY: PKCS#11's contract.
        let (mechanism, public, private, places) = unsafe {
            let places = [OutPointer::new(public_handle)?, OutPointer::new(private_handle)?];
            let (public, private) = (template(public, public_count), template(private, private_count));
            (mechanism(given), public?, private?, places)
        };
        let handles = create::generate(session, mechanism, &public, &private)?;
        places.into_iter().zip(handles).try_for_each(|(place, handle)| place.put(handle))
    }
}
