//! Asks an SGX processor for a sealing key. Gramine can get only the current microcode's key.
//!
//! The request is KEYREQUEST of Intel's manual, with the values that Gramine gives it.

use donjon_protocol::evidence::CpuSvn;
use zeroize::Zeroize;

const EGETKEY: u64 = 1;
const SEAL_KEY: u16 = 4;
/// Never MRSIGNER: anyone may sign a bundle.
const POLICY_MRENCLAVE: u16 = 1;
/// Leaves out AVX, AVX-512, PKRU and AMX, which a host may turn on or off without harm.
const XFRM_MASK: u64 = 0xffff_ffff_fff9_ff1b;

#[repr(C, align(512))]
struct EgetkeyRequest {
    key_name: u16,
    key_policy: u16,
    isv_svn: u16,
    reserved: u16,
    cpusvn: [u8; 16],
    flags_mask: u64,
    xfrm_mask: u64,
    key_id: [u8; 32],
    misc_mask: u32,
    config_svn: u16,
    padding: [u8; 434],
}

const _: () = assert!(size_of::<EgetkeyRequest>() == 512);

#[repr(C, align(16))]
pub struct ProcessorKey(pub [u8; 16]);

impl Drop for ProcessorKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

/// `None` if the processor refuses, as it does for a version above its own. Outside an enclave
/// the instruction ends the process.
#[allow(unsafe_code)]
pub fn seal_key(cpusvn: CpuSvn) -> Option<ProcessorKey> {
    let request = EgetkeyRequest {
        key_name: SEAL_KEY,
        key_policy: POLICY_MRENCLAVE,
        isv_svn: 0,
        reserved: 0,
        cpusvn: cpusvn.0,
        // This covers the debug flag, so an enclave that its host can read gets a different key.
        flags_mask: u64::MAX,
        xfrm_mask: XFRM_MASK,
        key_id: [0; 32],
        misc_mask: u32::MAX,
        config_svn: 0,
        padding: [0; 434],
    };
    let mut key = ProcessorKey([0; 16]);
    let status: u64;
    // SAFETY: the instruction reads the request and writes the key, which are live, aligned as it
    // demands, and in the enclave's memory. The compiler reserves `rbx`, so it is restored.
    unsafe {
        std::arch::asm!(
            "xchg {request}, rbx",
            "enclu",
            "xchg {request}, rbx",
            request = inout(reg) &raw const request => _,
            inout("rax") EGETKEY => status,
            in("rcx") &raw mut key,
            options(nostack),
        );
    }
    (status as u32 == 0).then_some(key)
}
