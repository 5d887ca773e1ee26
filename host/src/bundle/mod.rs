//! Bundles: an image, its runtime and an identity. All of it is public.
//!
//! A bundle is a tar file. Its first entry is the [`Label`], and the files follow under `root/`.

mod libraries;
pub mod pinned;
mod sources;
mod tree;

use std::fs::File;
use std::io::{self, Read, Write};

use donjon_local_files::At;
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{DecodeError, Stored};
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::Identity;
use donjon_protocol::text::{Escaped, Size};
use minicbor::{Decode, Encode};

pub use donjon_launcher::frontend::MAX_LABEL;
pub use donjon_launcher::setup::{IMAGE, PROGRAM};
pub use libraries::{LOADER, Libraries};
pub use sources::{FileSource, Sources};
pub use tree::{FileDigests, Tree, Trees};

use crate::platforms::{self, BootChoice, SignedManifest};
use crate::{Error, Result, Step};

/// The largest size of a bundle, counting its files and their headers.
const MAX_BUNDLE: u64 = 4 << 30;

#[derive(Clone, Debug, Encode, Decode)]
pub struct Label {
    #[n(0)]
    pub identity: Identity,
    /// What SGX hardware needs to launch it. Ask [`Label::evidence`] whether it is for hardware.
    #[n(1)]
    pub signed: Option<SignedManifest>,
    /// How a VM is to be started.
    #[n(2)]
    pub boot: Option<BootChoice>,
}

impl Stored for Label {
    const FORMAT: &'static str = "bundle";
}

pub fn write(label: &Label, tree: &Tree, out: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::new(out));
    let mut append = |path: &str, size: u64, contents: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o555);
        archive.append_data(&mut header, path, contents).step("write the bundle")
    };
    let label = label.to_stored();
    append("label", label.len() as u64, &mut &label[..])?;
    for name in tree.files()?.keys() {
        let path = tree.root().join(name);
        let mut file = File::open(&path).at("read", &path)?;
        append(&format!("root/{name}"), file.metadata().at("read", &path)?.len(), &mut file)?;
    }
    archive.into_inner().and_then(|mut out| out.flush()).step("write the bundle")?;
    Ok(())
}

/// Takes a bundle's files into the cache. The tree's hash comes from the bytes that were read,
/// whatever the label says.
pub fn read(trees: &Trees, bundle: impl Read) -> Result<(Label, Tree)> {
    let damaged = |cause: &dyn std::fmt::Display| {
        let cause = Escaped(&cause.to_string()).to_string();
        Error::Unusable(format!(
            "this is not a whole bundle ({cause}); make one with `donjon pack --out FILE`"
        ))
    };
    let mut archive = tar::Archive::new(io::BufReader::new(bundle));
    let mut entries = archive.entries().map_err(|error| damaged(&error))?.raw(true);
    let mut label = Vec::new();
    let first = entries.next().ok_or_else(|| damaged(&"it is empty"))?;
    let read = first.and_then(|entry| entry.take(MAX_LABEL as u64).read_to_end(&mut label));
    read.map_err(|_| damaged(&"it does not begin with a label"))?;
    let label = Label::from_stored(&label).map_err(|error| match error {
        DecodeError::Newer { .. } => Error::Unusable(error.to_string()),
        _ => damaged(&error),
    })?;

    let mut draft = trees.draft()?;
    let mut long_name = None;
    // Raw entries, since the library would read a long name of any length into memory.
    for entry in entries {
        let mut entry = entry.map_err(|error| damaged(&error))?;
        if entry.raw_file_position().saturating_add(entry.size()) > MAX_BUNDLE {
            return Err(Error::Unusable(format!("a bundle may take {}", Size(MAX_BUNDLE))));
        }
        let kind = entry.header().entry_type();
        if kind.is_gnu_longname() {
            let mut name = String::new();
            entry.take(2048).read_to_string(&mut name).map_err(|error| damaged(&error))?;
            long_name = Some(name.trim_end_matches('\0').to_owned());
            continue;
        }
        let path = long_name.take().unwrap_or(String::from_utf8_lossy(&entry.path_bytes()).into());
        let size = entry.size();
        match path.strip_prefix("root/") {
            _ if kind.is_dir() => {}
            Some(name) if kind.is_file() && draft.add(name, &mut entry)? == size => {}
            _ => return Err(damaged(&format!("at `{path}`"))),
        }
    }
    Ok((label, draft.finish()?))
}

impl Label {
    /// For a platform that needs nothing but the identity.
    pub fn plain(identity: Identity) -> Self {
        Self { identity, signed: None, boot: None }
    }

    pub fn evidence(&self) -> EvidenceKind {
        platforms::of(self.identity.platform).evidence(self)
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.to_stored())
    }
}
