//! The `vm` platform, whose bundles also hold a kernel, an init and perhaps firmware.

mod kernel;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_host::bundle::{FileSource, LOADER, Label, Libraries, Sources, Tree};
use donjon_host::platforms::vm::image::{
    self, BootFiles, COMMAND_LINE, FIRMWARE, GUEST_ROOT, OWN_FOLDER,
};
use donjon_host::platforms::vm::qemu::{SNP_CPU, VmShape};
use donjon_host::platforms::{BootChoice, Finding};
use donjon_local_files::{At, Home};
use donjon_protocol::crypto::Digest;
use donjon_protocol::evidence::{EvidenceKind, Measurement, Tee};
use donjon_protocol::hosting::DISK_SESSION_PORT;
use donjon_protocol::identity::Identity;
use donjon_protocol::network::Transport::Tcp;
use donjon_vm_boot::{BootDisk, Firmware, Vcpus};

pub use self::kernel::GUEST_ROOT_VARIABLE;
use self::kernel::GuestKernel;
use super::{PackRequest, Packer, Prediction, no_such_evidence};
use crate::UsageError;
use crate::packing::images;

/// Larger than any firmware.
const MAX_FIRMWARE: u64 = 32 << 20;
/// More would need an IOMMU.
const MAX_CPUS: u16 = 255;

pub struct VmPacker;

impl Packer for VmPacker {
    fn library_folders(&self) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    fn add_own_files(&self, sources: &mut Sources, request: &PackRequest) -> Result<()> {
        check_choices(request)?;
        sources.retain(|place, _| !place.starts_with(OWN_FOLDER));
        match request.earlier.filter(|_| !request.launch.refresh).map(kernel::kept_files) {
            Some(Ok(kept)) if !kept.is_empty() => sources.extend(kept),
            _ => GuestKernel::find()?.put_into(sources)?,
        }
        sources.insert(COMMAND_LINE.into(), FileSource::text(donjon_vm_boot::COMMAND_LINE));
        sources.insert(image::LAYOUT.into(), FileSource::text(image::LAYOUT_VERSION));
        add_init(sources)?;

        let kept = request.earlier.map(|it| it.root().join(FIRMWARE)).filter(|it| it.exists());
        let Some(path) = request.launch.firmware.clone().or(kept) else { return Ok(()) };
        let firmware = donjon_local_files::read(&path, MAX_FIRMWARE)?;
        Firmware::parse(&firmware).with_context(|| path.display().to_string())?;
        if let (Some(_), Some(duty)) = (&request.launch.firmware, firmware_duty(request.boot)) {
            request.owner.notice(format!(
                "the firmware's file cannot show that it is sound; check that this build {duty}"
            ));
        }
        sources.insert(FIRMWARE.into(), FileSource::Bytes(firmware.into()));
        Ok(())
    }

    fn measure(
        &self,
        _: &Home,
        identity: Identity,
        tree: &Tree,
        boot: BootChoice,
    ) -> Result<(Label, Prediction)> {
        let BootFiles { image, bundle_disk } = image::boot_files(&identity, tree)?;
        let events = match boot.from_disk {
            true => BootDisk::new(&image, bundle_disk).boot(),
            false => image.direct_boot().clone(),
        };
        let path = tree.root().join(FIRMWARE);
        let firmware = donjon_local_files::if_present(fs::read(&path)).at("read", path)?;
        let firmware = firmware.as_deref().map(Firmware::parse).transpose()?;
        let prediction = match boot.evidence {
            EvidenceKind::Simulated => Measurement::Simulated(Digest(events.pcr_digest())).into(),
            EvidenceKind::Hardware(Tee::Tdx) => Prediction {
                measurement: Measurement::Tdx { rtmr1: events.rtmr1(), rtmr2: events.rtmr2() },
                mrtd: firmware.map(|it| it.mrtd()).transpose()?,
            },
            EvidenceKind::Hardware(Tee::Snp) if !boot.from_disk => {
                let missing = "SEV-SNP measures the firmware and the image as one; name a build of \
                               OVMF's AmdSevX64 with --firmware";
                let firmware = firmware.ok_or(UsageError(missing.into()))?.for_snp()?;
                let vcpus = Vcpus::new(VmShape::cpus(&identity.limits), SNP_CPU);
                let vcpus = vcpus.expect("the model is a known one");
                let launch_digest = firmware.launch_digest(&image.kernel_hashes(), &vcpus)?;
                Measurement::Snp { launch_digest }.into()
            }
            EvidenceKind::Hardware(_) => return Err(no_such_evidence(&identity)),
        };
        Ok((Label { boot: Some(boot), ..Label::plain(identity) }, prediction))
    }

    fn examine(&self) -> Vec<Finding> {
        let found = GuestKernel::find().map(|it| it.kernel.display().to_string());
        vec![Finding::optional("guest kernel", found.map_err(|it| format!("{it:#}")))]
    }
}

/// What firmware must do for its measurement to mean anything.
fn firmware_duty(boot: BootChoice) -> Option<&'static str> {
    Some(match boot.evidence {
        EvidenceKind::Simulated => return None,
        EvidenceKind::Hardware(Tee::Snp) => {
            "starts nothing unhashed: no disk, and no -shim, as AmdSevX64 does from edk2-stable202502 on"
        }
        EvidenceKind::Hardware(_) if boot.from_disk => {
            "measures all that it starts, and has neither a TPM driver nor the legacy loader"
        }
        EvidenceKind::Hardware(_) => "measures all that it starts, and has no TPM driver",
    })
}

/// Whether the bundle has this file as its firmware.
pub fn has_firmware(tree: &Tree, path: &Path) -> Result<bool> {
    let given = donjon_local_files::read(path, MAX_FIRMWARE)?;
    Ok(fs::read(tree.root().join(FIRMWARE)).is_ok_and(|kept| kept == *given))
}

fn check_choices(PackRequest { identity, boot, .. }: &PackRequest) -> Result<()> {
    let refusal = match boot.evidence {
        _ if identity.limits.cpus > Some(MAX_CPUS) => {
            format!("a VM may have {MAX_CPUS} processors")
        }
        EvidenceKind::Hardware(Tee::Snp) if boot.from_disk => {
            "SEV-SNP does not measure what boots from a disk; --disk-image goes with --tee tdx"
                .into()
        }
        _ if boot.from_disk
            && identity.limits.listen_rules().any(|it| it.contains(Tcp, DISK_SESSION_PORT)) =>
        {
            format!(
                "a VM that boots from a disk takes sessions on port {DISK_SESSION_PORT}; listen on another"
            )
        }
        evidence if identity.pin.is_some() && identity.name.is_some() => {
            let keeps_key =
                evidence.has_sealing_key() && (evidence.is_hardware() || !boot.from_disk);
            if keeps_key {
                return Ok(());
            }
            "this VM has no sealing key, and a pinned enclave takes none from its owner, so its \
             first reboot would lose its state; use --tee snp, or `donjon run --pin`"
                .into()
        }
        _ => return Ok(()),
    };
    bail!(UsageError(refusal))
}

/// Init has libraries of its own, since the bundle's may be those of an earlier one.
fn add_init(sources: &mut Sources) -> Result<()> {
    let mut libraries = Libraries::default();
    for name in ["libc.so.6", "libgcc_s.so.1", LOADER] {
        libraries.add(name, &[], "the VM's init")?;
    }
    // Before glibc 2.34 these were not part of the C library.
    for name in ["libnss_dns.so.2", "libnss_files.so.2"] {
        let _ = libraries.all_or_none(|libraries| libraries.add(name, &[], "glibc"));
    }
    for (name, path) in libraries.paths() {
        let folder = if name == LOADER { "lib64" } else { "lib" };
        sources.insert(format!("{GUEST_ROOT}{folder}/{name}"), FileSource::File(path.clone()));
    }
    sources.insert(format!("{GUEST_ROOT}init"), images::guest_init());
    Ok(())
}

/// Writes the raw disk that boots this bundle.
pub fn save_disk(identity: &Identity, tree: &Tree, path: &Path) -> Result<()> {
    let files = image::boot_files(identity, tree)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let (file, mut start) = (file.at("write", path)?, [0; 1024]);
    let before = file.metadata()?;
    // The gaps must read as zeros, and a device would keep what it held.
    ensure!(before.is_file(), "a disk image is written to a plain file");
    // The disk with the state often lies beside this one.
    let is_boot_disk =
        file.read_exact_at(&mut start, 0).is_ok() && BootDisk::is_start_of_one(&start);
    ensure!(
        before.len() == 0 || is_boot_disk,
        UsageError(format!(
            "{} holds something other than a boot disk; name another file, or delete it first",
            path.display()
        ))
    );
    file.set_len(0).at("write", path)?;
    Ok(files.write_disk(&file).at("write", path)?)
}
