//! What is computed from a firmware's file, and which files are refused.

use std::fs;
use std::process::Command;

use donjon_test_needs::{needs, snp_measure};
use donjon_vm_boot::{BootImage, COMMAND_LINE, Firmware, FirmwareError, Initrd, Sha384, Vcpus};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::made_up::{self, FirmwarePlan};
use crate::support::seeded;
use crate::{OVMF, text_of};

fn small_image() -> BootImage {
    BootImage::new(&made_up::stub("252"), &made_up::kernel(), COMMAND_LINE, &Initrd::default())
        .unwrap()
}

fn launch_digest(firmware: &[u8], count: u16, model: &str) -> Result<Sha384, FirmwareError> {
    let vcpus = Vcpus::new(count.try_into().unwrap(), model).unwrap();
    Firmware::parse(firmware)?.for_snp()?.launch_digest(&small_image().kernel_hashes(), &vcpus)
}

fn mrtd(firmware: &[u8]) -> Result<Sha384, FirmwareError> {
    Firmware::parse(firmware)?.mrtd()
}

fn sev_snp_measure() -> Command {
    let mut command = Command::new("python3");
    command.args(["-m", "sevsnpmeasure.cli"]).env("PYTHONPATH", snp_measure());
    command
}

#[needs(snp_measure)]
#[test]
fn the_launch_digest_is_that_of_sev_snp_measure_for_every_model() {
    let (folder, firmware) = (tempfile::tempdir().unwrap(), FirmwarePlan::default().build());
    fs::write(folder.path().join("firmware"), &firmware).unwrap();
    fs::write(folder.path().join("image"), small_image().as_bytes()).unwrap();
    for ((model, _), count) in Vcpus::MODELS.into_iter().zip([1, 2, 3, 8, 64]) {
        let mut command = sev_snp_measure();
        command.args(["--mode", "snp", "--ovmf", "firmware", "--kernel", "image"]);
        command.args(["--vcpu-type", model, "--vcpus", &count.to_string()]).current_dir(&folder);
        let ours = launch_digest(&firmware, count, &model.to_lowercase()).unwrap();
        assert_eq!(hex::encode(ours), text_of(&mut command).trim(), "{model}");
    }
}

#[needs(guest, snp_measure)]
#[test]
fn debians_ovmf_is_read_as_sev_snp_measure_reads_it_and_refused_for_lack_of_kernel_hashes() {
    let ovmf = fs::read(OVMF).unwrap();
    let ours = Firmware::parse(&ovmf).unwrap().for_snp().unwrap().digest;
    let theirs = text_of(sev_snp_measure().args(["--mode", "snp:ovmf-hash", "--ovmf", OVMF]));
    assert_eq!(hex::encode(ours), theirs.trim());
    assert_eq!(launch_digest(&ovmf, 2, "EPYC-v4"), Err(FirmwareError::NoKernelHashes));
}

#[test]
fn firmware_that_would_read_its_kernel_hashes_from_unmeasured_memory_is_refused() {
    let plan = FirmwarePlan::default;
    let with_hash_sections = |sections: &[[u32; 3]]| FirmwarePlan {
        snp: [&plan().snp[..4], sections].concat(),
        ..plan()
    };
    for (case, plan) in [
        ("no address", FirmwarePlan { hash_table_address: 0, ..plan() }),
        ("another page", FirmwarePlan { hash_table_address: 0x81_1c00, ..plan() }),
        ("across its end", FirmwarePlan { hash_table_address: 0x81_0fc0, ..plan() }),
        ("no section", with_hash_sections(&[])),
        ("an empty section", with_hash_sections(&[[0x81_0000, 0, 16]])),
        ("two sections", with_hash_sections(&[[0x81_0000, 0x1000, 16], [0x81_1000, 0x1000, 16]])),
    ] {
        let refusal = launch_digest(&plan.build(), 1, "EPYC-v4");
        assert_eq!(refusal, Err(FirmwareError::NoKernelHashes), "{case}");
    }
}

/// None of the real quotes comes with its firmware's file. This value is what
/// `td_shim_tee_info_hash.py -i FILE`, of the project td-shim, prints for the same file.
#[test]
fn mrtd_is_that_of_td_shims_tool() {
    let expected = "24d82d03c1a9cb22e575f4633000c635ba7b7350a87072f8148e428e6ca691909e03f86f81af94659274a09d4003403d";
    assert_eq!(hex::encode(mrtd(&FirmwarePlan::default().build()).unwrap()), expected);
}

#[needs(guest)]
#[test]
fn mrtd_covers_the_code_of_debians_ovmf_and_not_its_variables() {
    let ovmf = fs::read(OVMF).unwrap();
    let with_flipped = |offset: usize| {
        let mut changed = ovmf.clone();
        changed[offset] ^= 1;
        mrtd(&changed).unwrap()
    };
    assert_eq!(with_flipped(100), mrtd(&ovmf).unwrap());
    assert_ne!(with_flipped(ovmf.len() / 2), mrtd(&ovmf).unwrap());
}

#[needs(guest)]
#[test]
fn the_wrong_one_of_ovmfs_files_is_refused_with_the_cause() {
    let of = |name| mrtd(&fs::read(format!("/usr/share/OVMF/{name}")).unwrap());
    assert_eq!(of("OVMF_CODE.fd"), Err(FirmwareError::Partial));
    assert_eq!(of("OVMF_CODE_4M.fd"), Err(FirmwareError::Lacks("TDX")));
    assert_eq!(of("OVMF_VARS_4M.fd"), Err(FirmwareError::NotOvmf));
    let ovmf = fs::read(OVMF).unwrap();
    assert_eq!(mrtd(&ovmf[..ovmf.len() - 4096]), Err(FirmwareError::NotOvmf));
}

#[test]
fn firmware_whose_first_code_would_not_be_measured_is_refused() {
    let mut unmeasured = FirmwarePlan::default();
    unmeasured.tdx[0][4] = 0;
    for plan in [unmeasured, FirmwarePlan { tdx: Vec::new(), ..FirmwarePlan::default() }] {
        assert_eq!(mrtd(&plan.build()), Err(FirmwareError::Damaged("TDX")));
    }
}

#[test]
fn a_file_that_asks_for_too_much_is_refused_at_once() {
    assert_eq!(mrtd(&vec![0; 17 << 20]), Err(FirmwareError::TooLarge));
    let mut plan = FirmwarePlan::default();
    (plan.tdx[2][3], plan.snp[0][1]) = (0xffff_f000, 0xffff_f000);
    assert_eq!(mrtd(&plan.build()), Err(FirmwareError::Damaged("TDX")));
    assert_eq!(launch_digest(&plan.build(), 1, "EPYC-v4"), Err(FirmwareError::Damaged("SEV-SNP")));
}

proptest! {
    #![proptest_config(seeded(300))]

    /// The tables are in the last 2 KB.
    #[test]
    fn damaged_tables_cause_no_panic(
        changes in vec((prop_oneof![0..200usize, 940..1024usize, 1900..2048usize], 1..=255u8), 1..4),
    ) {
        let original = FirmwarePlan::default().build();
        let mut damaged = original.clone();
        for (from_end, flipped) in changes {
            damaged[original.len() - 1 - from_end] ^= flipped;
        }
        let _ = (mrtd(&damaged), launch_digest(&damaged, 2, "EPYC-v4"));
    }
}
