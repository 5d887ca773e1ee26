//! Secrets that `systemd-creds` has encrypted to this machine's TPM, so that no copy of the disk
//! holds them. The file `NAME.cred` takes the place of the file `NAME`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use zeroize::Zeroizing;

use crate::{At, FileError, MAX_TEXT};

/// The PCRs to bind a credential to, in the order in which they are tried. None is best, since an
/// update of the firmware would change them and lock the key away. But systemd 252 cannot decrypt a
/// credential that is bound to none, so the fallback is PCR 16, which is for debugging and stays
/// zero.
const PCRS: [&str; 2] = ["", "16"];

pub fn path_for(plain: &Path) -> PathBuf {
    let mut path = plain.as_os_str().to_owned();
    path.push(".cred");
    path.into()
}

/// Whether the secret is there, in either form.
pub fn exists(plain: &Path) -> bool {
    plain.exists() || path_for(plain).exists()
}

/// Prefers the plain file, so that a backup can be put in place of a credential that another TPM
/// encrypted.
pub fn read(plain: &Path) -> Result<Zeroizing<Vec<u8>>, FileError> {
    let encrypted = path_for(plain);
    if plain.exists() || !encrypted.exists() {
        return crate::read(plain, MAX_TEXT).map(Zeroizing::new);
    }
    // systemd has decrypted it for a service, which cannot reach the TPM itself.
    let given =
        std::env::var_os("CREDENTIALS_DIRECTORY").map(|it| Path::new(&it).join(name(plain)));
    if let Some(given) = given.filter(|it| it.exists()) {
        return crate::read(&given, MAX_TEXT).map(Zeroizing::new);
    }
    let advice = |error| {
        io::Error::other(format!(
            "{error}; it opens only for root, with the TPM that it was made for. On another \
             machine, put your backup of the key in place as {}",
            plain.display()
        ))
    };
    let credential = crate::read(&encrypted, MAX_TEXT)?;
    decrypt(plain, &credential).map_err(advice).at("decrypt", &encrypted)
}

/// Renames a credential that does not open here, but may open elsewhere or later. It never
/// overwrites one that was set aside earlier.
pub fn set_aside(credential: &Path) -> Result<PathBuf, FileError> {
    let mut names = (1u32..).map(|number| credential.with_extension(format!("cred.old{number}")));
    let aside = names.find(|it| it.symlink_metadata().is_err()).expect("the numbers do not end");
    std::fs::rename(credential, &aside).at("move", credential)?;
    Ok(aside)
}

/// The credential's name for systemd, which encrypts the name with the secret and checks it when
/// decrypting.
pub fn name(plain: &Path) -> String {
    format!("donjon.{}", plain.file_name().unwrap_or_default().display())
}

/// Gives only a credential that has been seen to decrypt.
pub fn encrypt(plain: &Path, secret: &[u8]) -> io::Result<Vec<u8>> {
    let attempt = |pcrs: &str| {
        let options = ["encrypt", "--with-key=tpm2", &format!("--tpm2-pcrs={pcrs}")];
        let credential = systemd_creds(&options, plain, secret)?.to_vec();
        match *decrypt(plain, &credential)? == secret {
            true => Ok(credential),
            false => Err(io::Error::other("systemd-creds does not give back what it encrypted")),
        }
    };
    attempt(PCRS[0]).or_else(|_| attempt(PCRS[1]))
}

pub fn decrypt(plain: &Path, credential: &[u8]) -> io::Result<Zeroizing<Vec<u8>>> {
    systemd_creds(&["decrypt"], plain, credential)
}

fn systemd_creds(options: &[&str], plain: &Path, input: &[u8]) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut command = Command::new("systemd-creds");
    command.args(options).arg(format!("--name={}", name(plain))).args(["-", "-"]);
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child =
        child.map_err(|it| io::Error::other(format!("cannot run systemd-creds: {it}")))?;
    // `systemd-creds` reads all its input before it writes, so this cannot deadlock. If it ends
    // early, its status says why.
    let _ = child.stdin.take().expect("it is piped").write_all(input);
    let ended = child.wait_with_output()?;
    let (output, errors) = (Zeroizing::new(ended.stdout), String::from_utf8_lossy(&ended.stderr));
    if !ended.status.success() {
        let last = errors.lines().last().unwrap_or("it failed").trim_end_matches('.');
        return Err(io::Error::other(format!("systemd-creds says: {last}")));
    }
    Ok(output)
}
