//! Judges what a confidential VM's measurement leaves out.
//!
//! On TDX, firmware of the host's choice could give RTMR1 and RTMR2 any value. So they mean nothing
//! until the other registers have been judged too.

use donjon_protocol::evidence::SNP_GUEST_POLICY;

use crate::{Claims, Expectation, FailedCheck, Reason, SnpClaims, TdxClaims};

/// The bit of the guest policy that is judged with the other hardware's debug modes.
const SNP_DEBUG: u64 = 1 << 19;

/// Gives every reason to refuse. `is_code_judged` is whether any measurement is demanded.
pub(crate) fn check(claims: &Claims, expected: &Expectation, is_code_judged: bool) -> Vec<Reason> {
    let of_tdx = claims.tdx.iter().flat_map(|tdx| {
        let firmware = check_firmware(&claims.measurement, expected, is_code_judged);
        [firmware, check_machine(tdx, expected, is_code_judged), check_rtmr3(tdx, expected)]
    });
    let of_snp = (claims.snp.iter()).flat_map(|snp| {
        [check_guest_policy(snp), check_has_minimum(snp, expected, is_code_judged)]
    });
    of_tdx.chain(of_snp).filter_map(Result::err).collect()
}

/// The values that both the owner and the policy accept. `None` if neither has named any.
fn accepted(own: Option<[u8; 48]>, listed: &[Vec<u8>]) -> Option<Vec<Vec<u8>>> {
    let is_listed = |own: &Vec<u8>| listed.is_empty() || listed.contains(own);
    match own {
        Some(own) => Some(Vec::from_iter(Some(own.to_vec()).filter(is_listed))),
        None => (!listed.is_empty()).then(|| listed.to_vec()),
    }
}

fn check_register(
    name: &str,
    found: &[u8],
    accepted: Option<Vec<Vec<u8>>>,
    is_required: bool,
) -> Result<(), Reason> {
    let reason = |summary: String| Reason::new(FailedCheck::Register, summary);
    match accepted {
        None if !is_required => Ok(()),
        None => Err(reason(format!("no value is expected for {name}, so it could be anything"))),
        Some(values) if values.iter().any(|it| it == found) => Ok(()),
        Some(values) if values.is_empty() => {
            Err(reason(format!("the policy does not list the value that the owner gave {name}")))
        }
        Some(values) => Err(reason(format!("{name} is not the one expected"))
            .expected(Vec::from_iter(values.iter().map(hex::encode)).join(" or "))),
    }
    .map_err(|reason| reason.found(hex::encode(found)))
}

fn check_firmware(found: &[u8], expected: &Expectation, is_required: bool) -> Result<(), Reason> {
    let accepted = accepted(expected.mrtd, &expected.policy.mrtds());
    check_register("the firmware (MRTD)", found, accepted, is_required).map_err(|reason| {
        reason.fix(
            "pack with --firmware FILE, or list in the policy's `measurements` an MRTD that the \
             firmware's maker has published for a build that measures all that it starts; never copy \
             the one above, which the host chose",
        )
    })
}

fn check_machine(tdx: &TdxClaims, expected: &Expectation, is_required: bool) -> Result<(), Reason> {
    let accepted = accepted(expected.rtmr0, expected.policy.rtmr(0));
    let name = "the VM's configuration (RTMR0)";
    check_register(name, &tdx.rtmr[0], accepted, is_required).map_err(|reason| {
        reason.fix(
            "boot this image on a machine that you trust, with the same firmware, memory, \
             processors and hypervisor, and put what this refusal finds there in the policy's \
             `rtmr0`; a value from this host could cover its own ACPI tables or boot options",
        )
    })
}

/// Nothing in a boot image extends it.
fn check_rtmr3(tdx: &TdxClaims, expected: &Expectation) -> Result<(), Reason> {
    let listed = expected.policy.rtmr(3);
    let accepted = accepted(listed.is_empty().then_some([0; 48]), listed);
    check_register("RTMR3", &tdx.rtmr[3], accepted, true)
        .map_err(|reason| reason.fix("have the host launch the bundle that you packed"))
}

fn check_guest_policy(snp: &SnpClaims) -> Result<(), Reason> {
    if snp.guest_policy & !SNP_DEBUG == SNP_GUEST_POLICY {
        return Ok(());
    }
    Err(Reason::new(FailedCheck::Attributes, "the VM was launched with another guest policy")
        .expected(format_args!("{SNP_GUEST_POLICY:#x}"))
        .found(format_args!("{:#x}", snp.guest_policy))
        .fix("have the host launch it with `donjon launch` or `donjon serve`"))
}

/// AMD rates no firmware, and goes on signing for versions that are known to be broken.
fn check_has_minimum(
    snp: &SnpClaims,
    expected: &Expectation,
    is_required: bool,
) -> Result<(), Reason> {
    if !is_required || expected.policy.has_snp_minimum() {
        return Ok(());
    }
    let summary = "no patch level is expected, so the firmware could have known flaws";
    Err(Reason::new(FailedCheck::Tcb, summary).found(snp.tcb).fix(
        "put the levels that AMD's security bulletins demand for this processor in the policy's \
         `snp_min_tcb`",
    ))
}
