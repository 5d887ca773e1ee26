//! Compiles Donjon's Erlang modules, which the crate carries.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=../erlang");
    println!("cargo::rerun-if-env-changed=ERLC");
    // A runtime loads code from its own OTP release or an older one, so use the oldest at hand.
    let erlc = env::var("ERLC").unwrap_or("erlc".into());
    let status = Command::new(&erlc)
        .args(["+deterministic", "-Werror", "-o"])
        .arg(env::var("OUT_DIR").expect("Cargo sets it"))
        .args(
            [
                "agent", "cbor", "cluster", "code", "dist", "enclave", "health", "link",
                "loopback", "shell",
            ]
            .map(|name| format!("../erlang/donjon_{name}.erl")),
        )
        .env_remove("ERL_COMPILER_OPTIONS")
        .status()
        .unwrap_or_else(|error| {
            panic!("cannot run {erlc}: {error}; install Erlang/OTP 25 or newer")
        });
    assert!(status.success(), "{erlc} failed");
}
