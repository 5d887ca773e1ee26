//! The installed Gramine: its files, its manifest, and its signer.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use donjon_local_files::{At, Home};
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Escaped;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::bundle::{MANIFEST_TEMPLATE, SignedManifest, Source, Sources, Tree};
use crate::{Error, Result, Step};

const LIBOS: &str = "gramine/libsysdb.so";
/// The part of Gramine that enters the enclave first. The signer measures it.
pub(crate) const SGX_PAL: &str = "gramine/libpal.so";
/// The runtime's own use of address space: stacks, code and literal areas, and Gramine's.
const ENCLAVE_OVERHEAD: u64 = 1 << 30;
/// Where SIGSTRUCT has ENCLAVEHASH.
const MRENCLAVE: std::ops::Range<usize> = 960..992;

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
        sources.insert(LIBOS.into(), Source::File(self.folder.join("libsysdb.so")));
        let pal = Some(self.folder.join("sgx/libpal.so")).filter(|pal| pal.exists());
        sources.extend(pal.map(|pal| (SGX_PAL.into(), Source::File(pal))));
    }

    pub fn loader(&self, hardware: bool) -> Result<PathBuf> {
        let path = self.folder.join(if hardware { "sgx/loader" } else { "direct/loader" });
        Ok(path.canonicalize().at("find Gramine's loader at", &path)?)
    }
}

/// Gramine looks for the quoting service under an abstract name first, and gives up if anyone
/// listens there. This takes the name without listening, so that no user's bundle can.
pub(crate) fn reserve_quoting_service_name() -> Option<OwnedFd> {
    const NAME: &[u8] = b"sgx_aesm_socket_base";
    let mut padded = [0; 107];
    padded[..NAME.len()].copy_from_slice(NAME);
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .ok()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(&padded).ok()?).ok().map(|()| socket)
}

/// The one manifest for hardware and for simulation. `files` are those of `tree`.
pub(crate) fn manifest(
    identity: &Identity,
    tree: &Tree,
    files: &BTreeMap<String, Digest>,
) -> Result<String> {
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

impl SignedManifest {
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

    /// Believe it only of a signature that was made on this machine.
    pub fn mrenclave(&self) -> Result<Vec<u8>> {
        let hash = self.sigstruct.get(MRENCLAVE).map(<[u8]>::to_vec);
        hash.ok_or_else(|| Error::Unusable("Gramine's signer made no SIGSTRUCT".into()))
    }
}

fn tool(command: &mut Command) -> Result<()> {
    let output = command.output().step("run Gramine's signer, which must be on PATH")?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let (name, last) =
            (command.get_program().display(), errors.lines().last().unwrap_or_default());
        return Err(Error::Unusable(format!("{name} failed: {}", Escaped(last))));
    }
    Ok(())
}
