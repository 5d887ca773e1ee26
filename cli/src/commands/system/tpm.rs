//! Moves the two keys that open a store's sealed folder off the disk, into credentials for the TPM.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use donjon_admin::owner_key;
use donjon_host::launcher::HostKey;
use donjon_local_files::{At, credential};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::Stored;
use zeroize::Zeroizing;

use super::files;
use super::service::{StoreService, has_systemd};
use super::users::output;
use crate::context::Context;
use crate::terminal::notice;

/// Whether this machine's TPM can be used. If it cannot, the user is told why.
pub fn is_usable() -> bool {
    let tried = match has_systemd() {
        true => credential::encrypt(Path::new("trial"), b"trial").map_err(|it| it.to_string()),
        false => Err("systemd is not running".into()),
    };
    let tell = |why: &String| {
        notice(format!(
            "no TPM can be used ({why}), so a copy of this machine's disk opens the store's keys"
        ));
    };
    tried.inspect_err(tell).is_ok()
}

/// A key that is made here never touches the disk.
pub fn protect_owner_key(context: &Context) -> Result<()> {
    let path = context.home.owner_key();
    let key = if path.symlink_metadata().is_ok() {
        // Only root can use the TPM, so another user's key has to stay in its file.
        if fs::metadata(&path).at("read", &path)?.uid() != 0 {
            notice(format!("{} is not root's, so it stays on the disk", path.display()));
            return Ok(());
        }
        if donjon_local_files::read_text(&path)?.contains("BEGIN ENCRYPTED") {
            return Ok(());
        }
        context.owner_key()?
    } else if credential::exists(&path) {
        return Ok(());
    } else {
        Secret::random()
    };
    let pem = owner_key::to_pem(&key, None)?;
    let encrypted = credential::encrypt(&path, pem.as_bytes()).at("encrypt", &path)?;
    if let Some(aside) = owner_key::release_credential(&context.home, &key)? {
        notice(format!("a credential that this TPM does not open is kept as {}", aside.display()));
    }
    donjon_local_files::replace(&credential::path_for(&path), &encrypted)?;
    destroy(&path, |program| Ok(Command::new(program)))
}

/// Called at the very end of `install`, so that the user does not miss the advice.
pub fn ask_for_export(context: &Context) {
    let path = context.home.owner_key();
    if !path.exists() && credential::exists(&path) {
        notice(
            "the owner's key opens only with this machine's TPM. If that is lost, so are this \
             store, root's other enclaves and all their backups; unless you have done so, keep \
             what `donjon system export-owner-key` prints on another machine",
        );
    }
}

/// Gives the store's host key, if it is a credential from now on. The store's user could make root
/// follow a link, so only that user touches its home, and the credential lies in a folder of root's.
pub fn protect_host_key(service: &StoreService, has_tpm: bool) -> Result<Option<PublicKey>> {
    let (plain, kept) = (service.host_key()?, service.host_credential());
    let earlier = donjon_local_files::if_present(fs::read(&kept)).at("read", &kept)?;
    let earlier = earlier.map(|it| credential::decrypt(&plain, &it));
    let (key, is_kept) = match earlier {
        Some(Ok(key)) => (key, true),
        unusable => {
            if let Some(Err(error)) = unusable {
                // No key is lost by this: the owner's key opens the state too, so the store only
                // has to be unlocked.
                notice(format!(
                    "{} does not open ({error}); making a new host key",
                    kept.display()
                ));
                credential::set_aside(&kept)?;
            }
            if !has_tpm {
                let drop_in = service.drop_in();
                donjon_local_files::if_present(fs::remove_file(&drop_in)).at("remove", drop_in)?;
                return Ok(None);
            }
            (plain_or_new(service, &plain)?, false)
        }
    };
    let public = HostKey::from_stored(&key)?.public();
    if !is_kept {
        files::put(&kept, &credential::encrypt(&plain, &key).at("encrypt", &plain)?, 0o600, 0)?;
    }
    let drop_in = format!(
        "# Made by `donjon system install`. systemd decrypts the key with the TPM.\n\
         [Service]\nLoadCredentialEncrypted={}:{}\nDeviceAllow=/dev/tpmrm0 rw\n",
        credential::name(&plain),
        kept.display()
    );
    files::put(service.drop_in(), drop_in.as_bytes(), 0o644, 0)?;
    output(service.as_its_user("ln")?.arg("-sfT").arg(&kept).arg(credential::path_for(&plain)))?;
    destroy(&plain, |program| service.as_its_user(program))?;
    Ok(Some(public))
}

fn plain_or_new(service: &StoreService, plain: &Path) -> Result<Zeroizing<Vec<u8>>> {
    if !plain.exists() {
        return Ok(HostKey::random().to_stored().into());
    }
    let read = service.as_its_user("head")?.args(["-c", "4096"]).arg(plain).output();
    Ok(read.at("read", plain)?.stdout.into())
}

/// A file with another hard link is somebody's backup, so it is unlinked and not overwritten.
fn destroy(path: &Path, command: impl Fn(&str) -> Result<Command>) -> Result<()> {
    let Some(file) = donjon_local_files::if_present(path.symlink_metadata()).at("read", path)?
    else {
        return Ok(());
    };
    if file.is_file() && file.nlink() == 1 {
        output(command("shred")?.args(["--iterations=1", "--remove"]).arg(path))?;
    } else {
        output(command("unlink")?.arg(path))?;
        notice(format!("{} was a link; the file's other name still holds the key", path.display()));
    }
    Ok(())
}
