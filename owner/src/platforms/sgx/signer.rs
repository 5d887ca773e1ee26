//! Runs Gramine's signer.

use std::fs;
use std::process::Command;

use anyhow::{Context as _, Result, bail};
use donjon_host::bundle::Tree;
use donjon_host::platforms::sgx::{SGX_PAL, SignedManifest, manifest};
use donjon_local_files::{At, Home};
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Escaped;

/// Has Gramine's signer measure the enclave, which needs no SGX. Results are cached.
pub fn sign(home: &Home, identity: &Identity, tree: &Tree) -> Result<SignedManifest> {
    let manifest = manifest(identity, tree, &tree.files()?)?;
    let folder = home.cache("sgx");
    let cached = folder.join(Digest::of(manifest.as_bytes()).to_string());
    if let Ok(Some(signed)) = donjon_local_files::load(&cached) {
        return Ok(signed);
    }
    donjon_local_files::make_folder(&folder)?;
    let work = tempfile::tempdir_in(&folder).at("write in", &folder)?;
    let file = |name: &str| work.path().join(name);

    // The processor wants a signature, but nothing here trusts or derives from the signer.
    let key = folder.join("signer.pem");
    if !key.exists() {
        tool(Command::new("gramine-sgx-gen-private-key").arg(file("key")))?;
        donjon_local_files::create_once(&key, &fs::read(file("key")).at("read", file("key"))?)?;
    }
    fs::write(file("manifest"), manifest).at("write", file("manifest"))?;
    let mut signer = Command::new("gramine-sgx-sign");
    signer.args(["--quiet", "--date", "0000-00-00"]);
    let arguments = [
        ("--key", key),
        ("--chroot", tree.root()),
        ("--libpal", tree.root().join(SGX_PAL)),
        ("--manifest", file("manifest")),
        ("--output", file("manifest.sgx")),
        ("--sigfile", file("sig")),
    ];
    arguments.iter().for_each(|(flag, path)| _ = signer.arg(flag).arg(path));
    tool(&mut signer)?;

    let read = |name| fs::read(file(name)).at("read", file(name));
    let signed =
        SignedManifest { manifest: read("manifest.sgx")?.into(), sigstruct: read("sig")?.into() };
    donjon_local_files::save(&cached, &signed)?;
    Ok(signed)
}

fn tool(command: &mut Command) -> Result<()> {
    let output = command.output().context("cannot run Gramine's signer, which must be on PATH")?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let (name, last) =
            (command.get_program().display(), errors.lines().last().unwrap_or_default());
        bail!("{name} failed: {}", Escaped(last));
    }
    Ok(())
}
