//! Where a VM's evidence and sealing key come from.

pub mod hypervisor;
pub mod snp;
mod tpm;
mod tsm;

use std::io;
use std::path::Path;

use donjon_platforms::LauncherLink;
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::evidence::tpm::{fingerprint, voucher};
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use rustix::io::Errno;

use self::tpm::SoftwareTpm;
pub use self::tsm::TsmReports;
use crate::failure::{BAD_KERNEL, BAD_TPM, Because, BootFailure, NO_EVIDENCE, NO_REPORTS, NOT_KVM};
use crate::is_tdx_guest;
use crate::system::mount_kernel_folder;

const CONFIGFS: &str = "/sys/kernel/config";

/// One value decides both the evidence and the key. So no VM that gives hardware evidence ever
/// takes a key from its host.
enum EvidenceSource {
    Tdx(TsmReports),
    Snp(TsmReports),
    Simulation(SoftwareTpm),
}

pub struct GuestAttester {
    source: EvidenceSource,
    /// Stands in where no sealing key outlasts the boot, so that the core can at least be started
    /// again without its owner.
    key_of_boot: Secret,
}

impl GuestAttester {
    /// The kernel learns of TDX and SEV-SNP from the processor, and not from the host. If it has
    /// found either, a driver that the host has made fail does not turn the VM into a simulation.
    pub(crate) fn detect() -> Result<Self, BootFailure> {
        let reports = |provider| {
            if !hypervisor::shows_kvm(&crate::system::kernel_log().because(BAD_KERNEL)?) {
                return Err(NOT_KVM.into());
            }
            mount_kernel_folder("configfs", CONFIGFS).because(NO_REPORTS)?;
            let entry = Path::new(CONFIGFS).join("tsm/report/donjon");
            TsmReports::open(&entry, provider).because(NO_REPORTS)
        };
        let of_snp = ["/sys/devices/system/cpu/sev", "/sys/devices/platform/sev-guest"];
        let source = if is_tdx_guest() {
            EvidenceSource::Tdx(reports("tdx_guest")?)
        } else if of_snp.iter().any(|path| Path::new(path).exists()) {
            EvidenceSource::Snp(reports("sev_guest")?)
        } else if Path::new(tpm::DEVICE).exists() {
            EvidenceSource::Simulation(SoftwareTpm::open().because(BAD_TPM)?)
        } else {
            return Err(NO_EVIDENCE.into());
        };
        Ok(Self { source, key_of_boot: Secret::random() })
    }

    /// What an owner knows a VM by that has no launcher.
    pub(crate) fn host_key(&self) -> PublicKey {
        match &self.source {
            EvidenceSource::Simulation(tpm) => fingerprint(&tpm.key),
            EvidenceSource::Tdx(_) | EvidenceSource::Snp(_) => self.key_of_boot.public_key(),
        }
    }

    pub(crate) fn evidence(
        &self,
        data: &ReportData,
        launcher: Option<&LauncherLink>,
    ) -> io::Result<Evidence> {
        let tpm = match &self.source {
            EvidenceSource::Simulation(tpm) => tpm,
            EvidenceSource::Tdx(reports) | EvidenceSource::Snp(reports) => {
                return reports.evidence(data);
            }
        };
        let mut quote = tpm.quote(data)?;
        let vouched = launcher.map(|it| it.ask(&Ask::Evidence(voucher(&tpm.key)))).transpose()?;
        if let Some(Reply::Evidence(Evidence::Simulated { host, report })) = vouched {
            quote.launcher = Some((host, report));
        }
        Ok(Evidence::Tpm(quote.into()))
    }

    pub(crate) fn sealing_key(&self, launcher: Option<&LauncherLink>) -> io::Result<Reply> {
        match (&self.source, launcher) {
            (EvidenceSource::Snp(reports), _) => {
                let version = snp::sealing_version(&reports.report(&[0; 64])?);
                self.earlier_key(version.ok_or(Errno::BADMSG)?)
            }
            (EvidenceSource::Simulation(_), Some(launcher)) => launcher.ask(&Ask::SealingKey),
            (EvidenceSource::Simulation(_), None) | (EvidenceSource::Tdx(_), _) => {
                Ok(Reply::KeyOfBoot(self.key_of_boot.derive("donjon sealing for one boot 1", &())))
            }
        }
    }

    pub(crate) fn earlier_key(&self, version: CpuSvn) -> io::Result<Reply> {
        let EvidenceSource::Snp(_) = self.source else { return Err(Errno::NOKEY.into()) };
        Ok(Reply::VersionedKey(snp::sealing_key(version)?, version))
    }
}
