//! The files of the installed Gramine.

use std::path::{Path, PathBuf};

use donjon_local_files::At;
use donjon_protocol::evidence::EvidenceKind;

use crate::bundle::{FileSource, Sources};
use crate::{Error, Result};

pub(super) const LIBOS: &str = "gramine/libsysdb.so";
/// The part of Gramine that enters the enclave first. The signer measures it.
pub const SGX_PAL: &str = "gramine/libpal.so";

pub struct Gramine {
    /// The folder with `libsysdb.so`, `direct/` and `sgx/`.
    folder: PathBuf,
}

impl Gramine {
    /// The one on `PATH`.
    pub fn find() -> Result<Self> {
        let commands = ["gramine-sgx", "gramine-direct"].into_iter().flat_map(crate::on_path);
        let prefixes = commands.flat_map(|command| Some(command.ancestors().nth(2)?.to_owned()));
        let mut folders = prefixes.flat_map(|prefix| {
            ["lib/x86_64-linux-gnu", "lib64", "lib"].map(|lib| prefix.join(lib).join("gramine"))
        });
        let folder = folders.find(|folder| folder.join("libsysdb.so").exists());
        folder.map(|folder| Self { folder }).ok_or_else(|| {
            Error::Unusable(
                "the sgx platform needs Gramine 1.9, and none is on PATH; \
                 install it from gramineproject.io"
                    .into(),
            )
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Gramine's own glibc, whose system calls enter the library OS without a trap.
    pub fn patched_libc(&self) -> Option<PathBuf> {
        Some(self.folder.join("runtime/glibc")).filter(|folder| folder.join("libc.so.6").exists())
    }

    /// Adds the parts of Gramine that are measured.
    pub fn put_into(&self, sources: &mut Sources) {
        sources.insert(LIBOS.into(), FileSource::File(self.folder.join("libsysdb.so")));
        let pal = Some(self.folder.join("sgx/libpal.so")).filter(|pal| pal.exists());
        sources.extend(pal.map(|pal| (SGX_PAL.into(), FileSource::File(pal))));
    }

    pub(super) fn loader(&self, evidence: EvidenceKind) -> Result<PathBuf> {
        let name = if evidence.is_hardware() { "sgx/loader" } else { "direct/loader" };
        let path = self.folder.join(name);
        Ok(path.canonicalize().at("find Gramine's loader at", &path)?)
    }
}
