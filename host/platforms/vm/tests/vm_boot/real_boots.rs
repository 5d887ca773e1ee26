//! The formulas, against evidence from real machines and the hashes of what those booted.

use std::fs;

use aws_lc_rs::digest::{SHA256, digest};
use donjon_test_needs::{boots, needs};
use donjon_verifier::{Claims, Quote};
use donjon_vm_boot::{BootEvents, KernelHashes, SnpFirmware, SnpSection, SnpSectionKind, Vcpus};
use serde_json::Value;

fn inputs_and_claims(name: &str, evidence: &str) -> (Value, Claims) {
    let read = |file| fs::read(boots().join(name).join(file)).unwrap();
    let claims = Quote::parse(&read(evidence)).unwrap().unverified_claims().clone();
    (serde_json::from_slice(&read("inputs.json")).unwrap(), claims)
}

fn hash<const N: usize>(value: &Value) -> [u8; N] {
    hex::decode(value.as_str().unwrap()).unwrap().try_into().unwrap()
}

fn number<T: TryFrom<u64>>(value: &Value) -> T {
    value.as_u64().and_then(|it| it.try_into().ok()).unwrap()
}

fn events_of_a_bare_kernel(inputs: &Value) -> BootEvents {
    BootEvents {
        partition_table: None,
        first_program: hash(&inputs["kernel_authenticode"]),
        later_programs: Vec::new(),
        sections: Vec::new(),
        command_line: hash(&inputs["command_line_sha384"]),
        initrd: hash(&inputs["initrd_sha384"]),
    }
}

#[needs(boots)]
#[test]
fn a_direct_boot_on_tdx_gave_the_predicted_registers() {
    let (inputs, claims) = inputs_and_claims("tdx-direct", "quote.bin");
    let events = events_of_a_bare_kernel(&inputs);
    assert_eq!(claims.tdx.unwrap().rtmr[1..3], [events.rtmr1(), events.rtmr2()]);
}

#[needs(boots)]
#[test]
fn a_disk_boot_on_google_clouds_tdx_gave_the_predicted_registers() {
    let (inputs, claims) = inputs_and_claims("tdx-gcp-disk", "quote.bin");
    let events = BootEvents {
        partition_table: Some(hash(&inputs["partition_table_sha384"])),
        first_program: hash(&inputs["uki_authenticode"]),
        later_programs: vec![hash(&inputs["kernel_authenticode"])],
        ..events_of_a_bare_kernel(&inputs)
    };
    assert_eq!(claims.tdx.unwrap().rtmr[1..3], [events.rtmr1(), events.rtmr2()]);
}

#[needs(boots)]
#[test]
fn a_direct_boot_on_snp_gave_the_predicted_digest() {
    let (inputs, claims) = inputs_and_claims("snp-direct", "report.bin");
    let section = |it: &Value| SnpSection {
        address: number(&it["gpa"]),
        size: number(&it["size"]),
        kind: SnpSectionKind::from_number(number(&it["section_type"])).unwrap(),
    };
    let firmware = SnpFirmware {
        digest: hash(&inputs["digest_after_firmware"]),
        sections: inputs["firmware_sections"].as_array().unwrap().iter().map(section).collect(),
        hash_table_address: number(&inputs["hashes_table_gpa"]),
        other_vcpus_start: number(&inputs["reset_eip"]),
    };
    let command_line = format!("{}\0", inputs["command_line"].as_str().unwrap());
    let hashes = KernelHashes {
        kernel: hash(&inputs["kernel_sha256"]),
        initrd: hash(&inputs["initrd_sha256"]),
        command_line: digest(&SHA256, command_line.as_bytes()).as_ref().try_into().unwrap(),
    };
    let count = number::<u16>(&inputs["vcpus"]).try_into().unwrap();
    let vcpus = Vcpus::new(count, inputs["vcpu_type"].as_str().unwrap()).unwrap();
    assert_eq!(claims.measurement, firmware.launch_digest(&hashes, &vcpus).unwrap());
}
