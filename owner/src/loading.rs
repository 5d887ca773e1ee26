//! Reads a file of code, and what it needs with it, as its kind of enclave wants it.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use donjon_admin::workload::{CodeKind, Workload};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Kind;
use donjon_protocol::sites::CONFIGURATION_FILE;
use donjon_protocol::text::Size;
use donjon_protocol::workload::Area;
use donjon_session::Error;

use crate::Owner;

/// Nothing may take more than `limit` bytes.
pub fn add(owner: &Owner, workload: &mut Workload, path: &Path, limit: u64) -> Result<()> {
    match CodeKind::of(path)? {
        CodeKind::Lua => Ok(workload.add_script(path, limit)?),
        CodeKind::Library => Ok(workload.add_library(path, limit)?),
        CodeKind::Sites => add_sites(owner, workload, path, limit),
        CodeKind::Release | CodeKind::Module | CodeKind::Escript | CodeKind::ContainerImage => {
            Ok(workload.add_code(path, limit)?)
        }
    }
}

pub fn check_kind(path: &Path, kind: Kind) -> Result<()> {
    const IMAGE_FORMS: &str = "Give an OCI folder, or a file from `docker save` or `skopeo copy \
                               docker://IMAGE oci-archive:FILE`, plain or in gzip or zstd";
    let needed = match CodeKind::of(path) {
        // A name such as redis:7 ends up here too.
        Err(Error::File(cause)) if kind == Kind::Container => bail!("{cause}. {IMAGE_FORMS}"),
        Err(_) if kind == Kind::Container => {
            bail!("{} is no container image that can be read. {IMAGE_FORMS}", path.display())
        }
        code => code?.image(),
    };
    ensure!(
        needed == kind,
        "{} is for a {needed} enclave, and this is a {kind} enclave",
        path.display()
    );
    Ok(())
}

/// A tls enclave's configuration, with the certificates and CRLs that it names.
fn add_sites(owner: &Owner, workload: &mut Workload, path: &Path, limit: u64) -> Result<()> {
    ensure!(workload.size() == 0, "a tls enclave takes one .toml file, with no --file");
    let compiled = donjon_sites::read(path)?;
    compiled.notices.iter().for_each(|it| owner.notice(it));
    let bytes = compiled.configuration.to_stored();
    // A reload holds the old and the new, each as sent and as parsed.
    let most = limit / 8;
    ensure!(
        bytes.len() as u64 <= most,
        "the files that {} names are over {}, an eighth of the memory limit; raise it with --memory",
        path.display(),
        Size(most)
    );
    Ok(workload.insert(Area::Code, CONFIGURATION_FILE, bytes)?)
}
