//! Long-lived keys, kept out of swap.

use std::ops::Deref;

use donjon_protocol::crypto::Secret;
use donjon_protocol::fault::Fault;

/// A page of its own, so that freeing a neighbour cannot unlock it.
#[repr(align(4096))]
struct SecretPage(Secret);

pub struct LockedSecret(Box<SecretPage>);

impl LockedSecret {
    #[allow(unsafe_code)]
    pub fn new(secret: Secret) -> Result<Self, Fault> {
        let mut page = Box::new(SecretPage(Secret([0; 32])));
        // SAFETY: the range is one live allocation, and locking does not change it.
        unsafe { rustix::mm::mlock((&raw mut *page).cast(), size_of::<SecretPage>()) }.map_err(
            |error| {
                Fault::host(format!(
                    "cannot lock a key in memory: {error}; raise `ulimit -l` to 64"
                ))
            },
        )?;
        page.0.0.copy_from_slice(&secret.0);
        Ok(Self(page))
    }
}

impl Deref for LockedSecret {
    type Target = Secret;

    fn deref(&self) -> &Secret {
        &self.0.0
    }
}
