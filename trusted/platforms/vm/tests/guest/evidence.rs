//! The hardware's interfaces, against a folder that answers as configfs does.

use std::fs;
use std::path::PathBuf;

use donjon_guest::attester::{TsmReports, hypervisor, snp};
use donjon_protocol::evidence::{CpuSvn, Evidence};
use donjon_test_authority::{Amd, Intel};
use donjon_verifier::{Collateral, Policy, Quote, verify};
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

struct StandIn(TempDir);

impl StandIn {
    /// Its generation grows by `writes` for each request, as if there had been that many.
    fn new(
        provider: &str,
        writes: u64,
        sign: impl Fn([u8; 64]) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let entry = Self(tempfile::tempdir().unwrap());
        let [input, output, generation] =
            ["inblob", "outblob", "generation"].map(|it| entry.path(it));
        fs::write(entry.path("provider"), format!("{provider}\n")).unwrap();
        fs::write(&generation, "0\n").unwrap();
        for blob in [&input, &output] {
            mkfifoat(CWD, blob, Mode::RWXU).unwrap();
        }
        std::thread::spawn(move || {
            for count in 1.. {
                let data = fs::read(&input).ok()?.try_into().unwrap();
                fs::write(&generation, format!("{}\n", count * writes)).ok()?;
                fs::write(&output, sign(data)).ok()?;
            }
            Some(())
        });
        entry
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self, provider: &str) -> std::io::Result<TsmReports> {
        TsmReports::open(self.0.path(), provider)
    }
}

fn assert_answers(reports: &TsmReports, collateral: &Collateral, policy: &str) {
    for data in [[1; 64], [2; 64]] {
        let Ok(Evidence::Quote(quote)) = reports.evidence(&data) else { panic!("no quote") };
        let (quote, policy) = (Quote::parse(&quote).unwrap(), Policy::parse(policy).unwrap());
        let verdict = verify(&quote, collateral, &policy, jiff::Timestamp::now()).unwrap();
        assert_eq!(verdict.claims().report_data, data);
    }
}

#[test]
fn each_request_gets_evidence_that_verifies_and_carries_its_own_data() {
    let (intel, amd) = (Intel::new(), Amd::new());
    let (for_tdx, for_snp) = (intel.clone(), amd.clone());
    let tdx = StandIn::new("tdx_guest", 1, move |data| for_tdx.td_quote([1; 48], data));
    assert_answers(&tdx.open("tdx_guest").unwrap(), &intel.td_collateral(), &intel.policy_line());
    let snp = StandIn::new("sev_guest", 1, move |data| for_snp.report([1; 48], data));
    assert_answers(&snp.open("sev_guest").unwrap(), &amd.collateral(), &amd.policy_line());
}

#[test]
fn another_driver_a_lost_or_foreign_write_and_an_empty_report_give_no_evidence() {
    assert!(StandIn::new("sev_guest", 1, Vec::from).open("tdx_guest").is_err());
    for (writes, length) in [(0, 64), (2, 64), (1, 0)] {
        let entry = StandIn::new("tdx_guest", writes, move |data| data[..length].into());
        assert!(entry.open("tdx_guest").unwrap().evidence(&[1; 64]).is_err(), "{writes} {length}");
    }
}

#[test]
fn the_sealing_key_is_asked_of_the_chip_for_the_policy_the_measurement_and_the_tcb() {
    let version = CpuSvn([1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0]);
    let expected = [
        [0b010, 0, 0, 0, 0, 0, 0, 0], // KEY_SEL is the VCEK, and the root is not the VMRK.
        [0b10_1001, 0, 0, 0, 0, 0, 0, 0], // GUEST_FIELD_SELECT has bits 0, 3 and 5.
        [0; 8],                       // VMPL and GUEST_SVN.
        [1, 2, 3, 4, 5, 6, 7, 8],     // TCB_VERSION.
    ];
    assert_eq!(snp::key_request(version), expected.as_flattened());
}

#[test]
fn its_version_is_the_lower_of_the_committed_and_the_launch_version_part_by_part() {
    let mut report = [9; 0x4a0];
    report[0x1e0..][..8].copy_from_slice(&[3, 0, 0, 0, 0, 0, 20, 7]);
    report[0x1f0..][..8].copy_from_slice(&[4, 0, 0, 0, 0, 0, 8, 7]);
    assert_eq!(snp::sealing_version(&report).unwrap().0[..9], [3, 0, 0, 0, 0, 0, 8, 7, 0]);
    assert_eq!(snp::sealing_version(&report[..0x1f4]), None);
}

#[test]
fn a_refusal_by_the_firmware_is_not_taken_for_a_key() {
    let has_key = |status, fill| {
        let mut response = [0; 64];
        response[0] = status;
        response[32..].fill(fill);
        snp::key_in_response(&response).is_some()
    };
    assert_eq!([has_key(0, 7), has_key(0x16, 7), has_key(0, 0)], [true, false, false]);
}

#[test]
fn only_the_kernels_own_line_shows_kvm() {
    assert!(hypervisor::shows_kvm("6,20,0,-;DMI: QEMU\n6,21,0,-;Hypervisor detected: KVM\n"));
    for log in [
        "",
        "6,21,0,-;Hypervisor detected: Microsoft Hyper-V\n",
        "6,20,0,-;DMI: ;Hypervisor detected: KVM\n",
        "6,20,0,-;a device\n DEVICE=;Hypervisor detected: KVM\n",
    ] {
        assert!(!hypervisor::shows_kvm(log), "{log}");
    }
}
