//! Gramine's manifest. The owner makes and signs it for hardware, and the host makes it to simulate.

use std::fs;

use donjon_local_files::At;
use donjon_protocol::encoding::{Bytes, Stored};
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Escaped;
use minicbor::{Decode, Encode};

use super::gramine::LIBOS;
use crate::bundle::{FileDigests, Tree};
use crate::{Error, Result};

/// Where a tree has its image's manifest, with gaps that [`manifest`] fills.
pub const MANIFEST_TEMPLATE: &str = "manifest.template";
/// Where SIGSTRUCT has ENCLAVEHASH.
const MRENCLAVE_OFFSET: usize = 960;
/// The runtime's own use of address space: stacks, code and literal areas, and Gramine's.
const ENCLAVE_OVERHEAD: u64 = 1 << 30;

/// What Gramine's signer makes.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SignedManifest {
    #[n(0)]
    pub manifest: Bytes,
    #[n(1)]
    pub sigstruct: Bytes,
}

impl Stored for SignedManifest {
    const FORMAT: &'static str = "signed manifest";
}

impl SignedManifest {
    /// `None` if the signature is cut short. Believe it only of one that was made on this machine.
    pub fn mrenclave(&self) -> Option<[u8; 32]> {
        self.sigstruct.get(MRENCLAVE_OFFSET..)?.first_chunk().copied()
    }

    /// Anyone can sign a manifest, so it could ask for more memory than its identity admits to.
    pub fn check_size(&self, identity: &Identity) -> Result<()> {
        let manifest = toml::from_slice::<toml::Table>(&self.manifest).unwrap_or_default();
        let size = manifest.get("sgx").and_then(|sgx| sgx.get("enclave_size")?.as_str());
        match size == Some(&enclave_size(identity)) {
            true => Ok(()),
            false => Err(Error::Unusable(
                "the bundle's manifest does not keep to its memory limit".into(),
            )),
        }
    }
}

/// The one manifest for hardware and for simulation. `files` are those of `tree`.
pub fn manifest(identity: &Identity, tree: &Tree, files: &FileDigests) -> Result<String> {
    let path = tree.root().join(MANIFEST_TEMPLATE);
    let (Some(libos), ..=65536) = (files.get(LIBOS), fs::metadata(&path).at("read", &path)?.len())
    else {
        return Err(Error::Unusable("this bundle was not made for the sgx platform".into()));
    };
    let mut trusted_files = String::new();
    for (name, digest) in files {
        // Gramine reads TOML, in which these would end the string or change it.
        if name.contains(|c: char| c == '\'' || c.is_control()) {
            return Err(Error::Unusable(format!("Gramine cannot name the file {}", Escaped(name))));
        }
        trusted_files += &format!("  {{ uri = 'file:/{name}', sha256 = '{digest}' }},\n");
    }

    Ok(fs::read_to_string(&path)
        .at("read", &path)?
        .replacen("{{libos}}", &libos.to_string(), 1)
        .replacen("{{identity}}", &identity.to_hex(), 1)
        .replacen("{{enclave_size}}", &enclave_size(identity), 1)
        .replacen("{{trusted_files}}", &trusted_files, 1))
}

fn enclave_size(identity: &Identity) -> String {
    let size = identity.limits.memory.saturating_add(ENCLAVE_OVERHEAD).min(1 << 46);
    format!("{}M", size.next_power_of_two() >> 20)
}
