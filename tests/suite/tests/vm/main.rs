//! The platform `vm`, under QEMU, OVMF and swtpm in software emulation.

mod busy_host;
mod cloud;
mod confinement;
mod disks;
mod frames;
mod packing;
mod serving;
mod tampering;

use std::process::Command;

use donjon_tests::{Machine, Outcome};

const SIMULATED: &str = "--platform vm --simulate";

/// Has the key sign a message, which OpenSSL must accept.
#[track_caller]
fn sign(owner: &Machine, store: &str, key: &str) {
    let public = owner.file("public.pem", owner.line(&format!("key pub {key} --in {store}")).ok());
    let message = owner.file("message", "to be signed");
    owner.line(&format!("key sign {key} message --out signature --in {store}")).ok();
    let mut openssl = Command::new("openssl");
    openssl.args(["dgst", "-sha256", "-verify", &public, "-signature", &owner.path("signature")]);
    assert_eq!(Outcome::of(openssl.arg(message), b"").ok(), "Verified OK");
}
