//! The keys image: a key store, and no interpreter.

#![forbid(unsafe_code)]

use std::sync::OnceLock;

use donjon_core::{Core, CoreHandle, Deployment, Image, KeyHolder, KeyUser, Lifecycle};
use donjon_keystore::Keystore;
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use zeroize::Zeroizing;

#[global_allocator]
static HEAP: donjon_keystore::WipingHeap = donjon_keystore::WipingHeap;

struct KeysImage {
    core: CoreHandle,
    keystore: OnceLock<Keystore>,
}

static KEYS: KeysImage = KeysImage { core: CoreHandle::new(), keystore: OnceLock::new() };

impl KeysImage {
    fn store(&self) -> Result<&Keystore, Fault> {
        self.keystore.get().ok_or_else(|| Fault::failed("the key store is not open"))
    }
}

impl Lifecycle for KeysImage {
    fn attach(&self, core: &'static Core) {
        self.core.set(core);
    }

    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        let keystore = Keystore::open(self.core.get())?;
        self.keystore.set(keystore).map_err(|_| Fault::failed("the key store is open already"))
    }
}

impl KeyHolder for KeysImage {
    fn keys(&self) -> Result<Vec<(String, Digest)>, Fault> {
        self.store()?.digests()
    }

    fn export_key(&self, label: &str) -> Result<Zeroizing<Vec<u8>>, Fault> {
        self.store()?.export(label)
    }

    fn import_key(&self, exported: &[u8]) -> Result<(), Fault> {
        self.store()?.import(exported)
    }

    fn key(&self, request: KeyRequest, user: &KeyUser) -> Result<KeyAnswer, Fault> {
        self.store()?.serve(request, user)
    }
}

fn main() {
    donjon_keystore::lock_heap();
    donjon_core::main(&Image::new(&KEYS).with_keys(&KEYS));
    loop {
        std::thread::park();
    }
}
