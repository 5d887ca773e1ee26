//! Builds the images, which this crate carries: `cargo install` copies nothing but executables.
//!
//! They get a Cargo invocation of their own, with fixed flags. So they have none of the command's
//! features, and the same source and toolchain give the same bytes in any folder.
//!
//! A debug build carries none, and reads those that `cargo build` leaves beside it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("Cargo sets it"));
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
    let beside = variable("OUT_DIR").ancestors().nth(3).expect("it is that deep").to_owned();
    if env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some() {
        println!("cargo::rerun-if-changed=build.rs");
        return println!("cargo::rustc-env=DONJON_IMAGES={}", beside.display());
    }
    let workspace = variable("CARGO_MANIFEST_DIR").parent().expect("it is a member").to_owned();
    for input in [
        "channel/src",
        "launcher/src",
        "module/src",
        "protocol/src",
        "transfer/src",
        "trusted",
        "values",
        "Cargo.toml",
        "Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    println!("cargo::rerun-if-env-changed=ERLC");

    let target = beside.with_file_name("images");
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home =
        cargo_home.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cargo"));
    let registries =
        std::fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten().flatten();
    let mut folders = vec![(workspace.clone(), "/donjon"), (target.clone(), "/target")];
    folders.extend(registries.map(|registry| (registry.path(), "/crates")));
    let remap = |flag: &str, separator: &str| {
        let flags = folders.iter().map(|(from, to)| format!("{flag}={}={to}", from.display()));
        flags.collect::<Vec<_>>().join(separator)
    };

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--locked", "--profile", "image", "--package", "donjon-image-*"]);
    cargo.args(["--message-format", "json-render-diagnostics"]).stderr(Stdio::inherit());
    cargo.arg("--target-dir").arg(&target).current_dir(&workspace);
    for wrapper in ["RUSTC_WORKSPACE_WRAPPER", "RUSTC_WRAPPER", "CLIPPY_ARGS"] {
        cargo.env_remove(wrapper);
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", remap("--remap-path-prefix", "\x1f"));
    cargo.env("CFLAGS", remap("-ffile-prefix-map", " ")).env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1");
    let built = cargo.output().expect("Cargo runs");
    assert!(built.status.success(), "the images did not build");
    link_aws_lc_of_images(&built.stdout, &variable("OUT_DIR"));

    println!("cargo::rustc-env=DONJON_IMAGES={}", target.join("image").display());
}

/// AWS-LC seeds itself from CPU jitter, which adds tens of milliseconds to every start. Only a
/// variable at build time turns that off, and `cargo install --git` reads no `.cargo/config.toml`.
/// The images' copy is the same version, built with that variable. Linked whole and first, it
/// leaves no symbol to be taken from the other.
fn link_aws_lc_of_images(cargo_messages: &[u8], out: &Path) {
    let messages = serde_json::Deserializer::from_slice(cargo_messages).into_iter();
    let message = messages.flatten().find(|it: &serde_json::Value| {
        it["reason"] == "build-script-executed"
            && it["package_id"].as_str().is_some_and(|id| id.contains("#aws-lc-sys@"))
    });
    let message = message.expect("the images have AWS-LC");
    let first = |list: &str| message[list][0].as_str().expect("AWS-LC is one static library");
    let library = first("linked_libs").trim_start_matches("static=");
    let folder = Path::new(first("linked_paths").trim_start_matches("native="));
    // Under its own name, the search could find the other copy first.
    let copy = out.join("libaws_lc_of_images.a");
    std::fs::copy(folder.join(format!("lib{library}.a")), copy).expect("AWS-LC was built there");
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=static:+whole-archive=aws_lc_of_images");
}
