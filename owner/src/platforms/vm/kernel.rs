//! Finds the guest's kernel, its modules and systemd's stub on the owner's machine.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use donjon_host::bundle::{FileSource, Sources, Tree};
use donjon_host::platforms::vm::image::{GUEST_ROOT, KERNEL, STUB};

/// Names a folder into which the packages have been unpacked, which takes no root.
pub const GUEST_ROOT_VARIABLE: &str = "DONJON_GUEST_ROOT";
const INSTALLED_STUB: &str = "usr/lib/systemd/boot/efi/linuxx64.efi.stub";
/// Each after those that it needs. A kernel may have any of them built in.
#[rustfmt::skip]
const MODULES: [&str; 10] = [
    // Hardware reports.
    "configfs", "tsm", "tdx-guest", "sev-guest",
    // QEMU's devices, Google's network card, and the sandbox's wire.
    "failover", "net_failover", "virtio_net", "virtio_blk", "gve", "veth",
];
/// Up to Linux 6.12, the driver for SEV-SNP gets AES-GCM from these. They are loaded first.
const CIPHER_MODULES: [&str; 4] = ["crypto_null", "gf128mul", "ghash-generic", "gcm"];

pub struct GuestKernel {
    pub kernel: PathBuf,
    stub: PathBuf,
    modules: PathBuf,
}

impl GuestKernel {
    /// The newest of Debian's cloud kernels.
    pub fn find() -> Result<Self> {
        let root = PathBuf::from(std::env::var_os(GUEST_ROOT_VARIABLE).unwrap_or("/".into()));
        let missing = |what: &str, package: &str| {
            format!(
                "the folder {} has no {what}; install Debian 12's {package}, or unpack it with `dpkg-deb -x` \
                 into a folder that {GUEST_ROOT_VARIABLE} names",
                root.display()
            )
        };
        let names = donjon_local_files::names_in(&root.join("boot"))?;
        let versions = names.iter().filter_map(|name| name.strip_prefix("vmlinuz-"));
        let numbers = |version: &&str| {
            Vec::from_iter(
                version.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse::<u64>),
            )
        };
        let version = versions.filter(|it| it.ends_with("-cloud-amd64")).max_by_key(numbers);
        let version =
            version.with_context(|| missing("kernel for a VM", "linux-image-6.12-cloud-amd64"))?;
        let stub = root.join(INSTALLED_STUB);
        ensure!(stub.exists(), missing("EFI stub", "systemd-boot-efi"));
        let folders = ["lib", "usr/lib"].map(|lib| root.join(lib).join("modules").join(version));
        let modules = folders.into_iter().find(|it| it.is_dir());
        Ok(Self {
            kernel: root.join(format!("boot/vmlinuz-{version}")),
            stub,
            modules: modules
                .with_context(|| format!("the modules of Linux {version} are missing"))?,
        })
    }

    pub fn put_into(self, sources: &mut Sources) -> Result<()> {
        let files = walkdir::WalkDir::new(self.modules.join("kernel")).into_iter().flatten();
        let files: BTreeMap<_, _> = files
            .filter_map(|it| Some((module_name(it.path())?.to_owned(), it.into_path())))
            .collect();
        let built_in = fs::read_to_string(self.modules.join("modules.builtin")).unwrap_or_default();
        for (order, name) in CIPHER_MODULES.into_iter().chain(MODULES).enumerate() {
            let Some(path) = files.get(name) else {
                let is_built_in = built_in.lines().any(|it| module_name(it.as_ref()) == Some(name));
                ensure!(
                    is_built_in || CIPHER_MODULES.contains(&name),
                    "{} lacks the module {name}; use Debian 12's linux-image-6.12-cloud-amd64",
                    self.kernel.display()
                );
                continue;
            };
            let file = path.file_name().unwrap_or_default().display();
            let place = format!("{GUEST_ROOT}modules/{order:02}-{file}");
            sources.insert(place, FileSource::File(path.clone()));
        }
        sources.insert(KERNEL.into(), FileSource::File(self.kernel));
        sources.insert(STUB.into(), FileSource::File(self.stub));
        Ok(())
    }
}

/// The same files, as an earlier bundle has them.
pub fn kept_files(tree: &Tree) -> Result<Sources> {
    let modules = format!("{GUEST_ROOT}modules/");
    let is_kept = |place: &String| place == KERNEL || place == STUB || place.starts_with(&modules);
    let places = tree.files()?.into_keys().filter(is_kept);
    Ok(places.map(|place| (place.clone(), FileSource::File(tree.root().join(place)))).collect())
}

fn module_name(path: &Path) -> Option<&str> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0)
}
