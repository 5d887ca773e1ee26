//! The system's files. Each is root's, and is replaced whole.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, chown, fchown, symlink};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use donjon_home::At;

/// A copy of its own, so that the service runs what its bundle was packed by, and nothing that
/// another user could replace.
pub const PROGRAM: &str = "/usr/local/lib/donjon/donjon";
/// Where `sudo` finds it.
const COMMAND: &str = "/usr/local/bin/donjon";
const MODULE: &str = "/usr/local/lib/donjon/libdonjon_pkcs11.so";
const REGISTRATION: &str = "/etc/pkcs11/modules/donjon.module";
const UNIT: &str = "/etc/systemd/system/donjon-store@.service";

const REGISTRATION_TEXT: &[u8] = include_bytes!("../../../../client/pkcs11/donjon.module");
const UNIT_TEXT: &[u8] = include_bytes!("../../../../host/systemd/donjon-store@.service");

/// What all the stores of a machine share.
pub struct Software {
    program: Vec<u8>,
    module: Vec<u8>,
}

impl Software {
    pub fn read(module: Option<&Path>) -> Result<Self> {
        let program = std::env::current_exe()?;
        let beside = program.with_file_name("libdonjon_pkcs11.so");
        let path = module.unwrap_or(&beside);
        let module = crate::context::read(path, 1 << 30)
            .context("the PKCS#11 module is needed; name it with --module")?;
        ensure!(
            module.starts_with(b"\x7fELF"),
            "{} is not a library; --module takes libdonjon_pkcs11.so",
            path.display()
        );
        Ok(Self { program: fs::read(&program).at("read", &program)?, module })
    }

    /// Gives whether a running store would have to start again.
    pub fn install(&self) -> Result<bool> {
        put(MODULE, &self.module, 0o644, 0)?;
        put(REGISTRATION, REGISTRATION_TEXT, 0o644, 0)?;
        let is_new = put(PROGRAM, &self.program, 0o755, 0)? | put(UNIT, UNIT_TEXT, 0o644, 0)?;
        match symlink(PROGRAM, COMMAND) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked.at("make", COMMAND)?,
        }
        Ok(is_new)
    }
}

/// Gives whether the contents changed. A process that has the old file open keeps it.
pub fn put(path: impl AsRef<Path>, contents: &[u8], mode: u32, group: u32) -> Result<bool> {
    let path = path.as_ref();
    let folder = path.parent().context("a file has a folder")?;
    open_folder(folder)?;
    if fs::read(path).is_ok_and(|present| present == contents) {
        chown(path, Some(0), Some(group)).at("change the owner of", path)?;
        fs::set_permissions(path, Permissions::from_mode(mode)).at("change the mode of", path)?;
        return Ok(false);
    }
    let written = tempfile::NamedTempFile::new_in(folder).and_then(|mut draft| {
        draft.write_all(contents)?;
        fchown(&draft, Some(0), Some(group))?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        fs::File::open(folder)?.sync_all()
    });
    written.at("write", path)?;
    Ok(true)
}

/// Makes what is missing of `path`, open to all whatever the umask.
fn open_folder(path: &Path) -> Result<()> {
    if let (false, Some(parent)) = (path.is_dir(), path.parent()) {
        open_folder(parent)?;
        fs::create_dir(path).at("make", path)?;
        fs::set_permissions(path, Permissions::from_mode(0o755)).at("make", path)?;
    }
    Ok(())
}

/// A folder of another user's, in one of root's. Root touches nothing inside it.
pub fn give_folder(path: &Path, mode: u32, user: u32, group: u32) -> Result<()> {
    open_folder(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).at("change the mode of", path)?;
    Ok(chown(path, Some(user), Some(group)).at("change the owner of", path)?)
}
