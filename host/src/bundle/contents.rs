//! What a bundle takes from the owner's machine, as it is gathered.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use super::libraries::Dynamic;
use super::{Libraries, Source, Sources};
use crate::Result;

/// Where `public_key:cacerts_get/0` looks first.
pub const CA_BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";

pub struct Contents {
    /// Whether the workload gets a small Linux, in which it can start programs.
    pub(super) is_split: bool,
    pub(super) sources: Sources,
    pub libraries: Libraries,
    /// The file of CA certificates to take, in place of the system's.
    pub authorities: Option<PathBuf>,
    /// Whether it began with the files of an earlier bundle.
    pub(super) is_kept: bool,
}

impl Contents {
    pub fn new(is_split: bool) -> Self {
        let (sources, libraries) = Default::default();
        Self { is_split, sources, libraries, authorities: None, is_kept: false }
    }

    /// Adds the libraries that the ELF file `object` needs.
    pub fn add_needs_of_bytes(&mut self, name: &str, object: &[u8]) -> Result<()> {
        let object = Dynamic::read(Cursor::new(object), name)?;
        object.needed.iter().try_for_each(|library| self.libraries.add(library, &[], name))?;
        Ok(self.libraries.check_versions(&object, name)?)
    }

    /// Adds the file or folder at `path`, if this machine has it.
    pub(super) fn add_if_present(&mut self, place: impl Into<String>, path: impl Into<PathBuf>) {
        self.sources.extend(Source::at(path.into()).map(|source| (place.into(), source)));
    }

    pub(super) fn add_certificate_authorities(&mut self) {
        let authorities = self.authorities.clone().or_else(|| {
            let usual = [Path::new("/").join(CA_BUNDLE), "/etc/pki/tls/certs/ca-bundle.crt".into()];
            usual.into_iter().find(|path| path.exists())
        });
        self.sources.extend(authorities.map(|path| (CA_BUNDLE.into(), Source::File(path))));
    }

    /// Completes it. What libraries open by themselves is known only once all are there.
    pub fn into_sources(mut self) -> Sources {
        if self.is_split {
            self.add_settings();
        }
        if self.is_split && !self.is_kept {
            self.add_system_files();
        }
        let libraries = self.libraries.paths();
        let files = libraries.map(|(name, it)| (format!("lib/{name}"), Source::File(it.into())));
        self.sources.extend(files);
        self.sources
    }
}
