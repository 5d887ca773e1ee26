//! Where root finds a key in the enclave's memory, and for how long.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use donjon_test_needs::needs;
use donjon_tests::eventually;

use crate::keeping::kill;
use crate::store::Store;

/// The flags of each mapping of the heap that holds the secret.
fn holders(pid: u32, secret: &[u8]) -> Vec<String> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let (mut range, mut is_heap, mut holders) = (0..0, false, Vec::new());
    for line in fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap().lines() {
        let first = line.split(' ').next().unwrap();
        if let Some((from, to)) = first.split_once('-') {
            let [from, to] = [from, to].map(|it| u64::from_str_radix(it, 16).unwrap());
            (range, is_heap) = (from..to, line.ends_with("[heap]"));
        } else if first == "VmFlags:" && is_heap {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            memory.read_exact_at(&mut bytes, range.start).unwrap();
            holders.extend(bytes.windows(secret.len()).any(|it| it == secret).then(|| line.into()));
        }
    }
    holders
}

#[needs(process, root)]
#[test]
fn the_heap_that_holds_a_key_is_locked() {
    let store = Store::start();
    store
        .sh("openssl genpkey -algorithm ed25519 -outform DER -out key; donjon key import web key")
        .ok();
    kill(&store);
    store.sh("donjon key sign web message").ok();
    let holders = holders(store.machine.pid("keys"), &store.read("key")[16..]);
    assert!(!holders.is_empty(), "the key is not on the heap");
    assert!(holders.iter().all(|flags| flags.contains(" lo ")), "{holders:?}");
}

#[needs(process, root)]
#[test]
fn a_key_that_was_imported_used_and_deleted_leaves_no_copy_on_the_heap() {
    let store = Store::start();
    store.sh("donjon start tls --name front; openssl genrsa -out key 2048").ok();
    store.sh("openssl rsa -in key -traditional -outform DER -out der").ok();
    // Past the modulus come the private exponent, and then the primes.
    let der = store.read("der");
    let secrets = [&der[300..332], &der[560..592], &der[700..732]];
    for name in ["keys", "front"] {
        let pid = store.machine.pid(name);
        let is_held = |secret: &&[u8]| !holders(pid, secret).is_empty();
        let key = |command| store.sh(&format!("donjon key {command} --in {name}")).ok();
        key("import web key");
        key("sign web message --out signature");
        assert!(secrets.iter().all(is_held));
        key("delete web");
        // A session's buffers are freed a moment after its client has gone.
        eventually("no copy is left", || (!secrets.iter().any(is_held)).then_some(()));
    }
}
