//! What this machine has, and lacks, for each platform.

use std::fs::{self, File};
use std::path::Path;

use rustix::process::Resource;

use crate::bundle::Otp;
use crate::gramine::Gramine;
use crate::jail;
use crate::sandbox::{self, Cgroup};

pub struct Finding {
    pub platform: &'static str,
    pub subject: &'static str,
    /// What was found, or what is missing and how to get it.
    pub result: Result<String, String>,
    /// Whether nothing runs on the platform without it.
    pub essential: bool,
}

/// `executable` is as in [`crate::launcher::Launcher`].
pub fn examine(executable: &Path) -> Vec<Finding> {
    let exists = |path: &str, fix: &str| {
        present(Path::new(path).exists(), path, &format!("no {path}: {fix}"))
    };
    let landlock = |connects, gramine| match jail::missing_protection(
        jail::landlock_version(),
        connects,
        gramine,
    ) {
        None => Ok(format!("Landlock version {}", jail::landlock_version())),
        Some(missing) => {
            Err(format!("{missing} or newer, with `landlock` in the kernel's lsm= list"))
        }
    };
    let runtimes: Vec<_> = Otp::installed()
        .map(|otp| format!("erts-{} in {}", otp.erts, otp.root.display()))
        .collect();
    let swap = fs::read_to_string("/proc/swaps").unwrap_or_default().lines().count() > 1;
    let gramine = Gramine::find();
    let signer = crate::on_path("gramine-sgx-sign").pop();
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let device = File::options().read(true).write(true).open("/dev/sgx_enclave");
    let confidential_vm =
        "launching there is not built; `donjon verify` judges its evidence anywhere";
    let probe = |with_volume, found: &str| {
        sandbox::probe(executable, with_volume).map(|()| found.into()).map_err(|it| it.to_string())
    };

    let findings = [
        ("process", "sandbox", true, jail::probe(executable).map(|()| "namespaces and seccomp work".into())),
        ("process", "workloads", false, probe(false, "get their own processes, /proc and network")),
        ("process", "FUSE", false, probe(true, "/data can be mounted")),
        ("process", "cgroup", false, cgroup()),
        ("process", "core dumps", false, core_dumps()),
        ("process", "arguments", false, Err("those of the programs that a workload starts show in this host's /proc: pass secrets in variables or files".into())),
        ("process", "key stores", false, present(jail::landlock_version() >= 3, "need no namespaces", "need the sandbox above, since Landlock is missing or older than in Linux 6.2")),
        ("process", "port filter", false, landlock(true, false).map_err(|it| format!("{it}; only tls enclaves and older bundles need it"))),
        ("process", "swap", false, present(!swap, "none", "a workload's memory can be swapped out: encrypt the swap, or turn it off")),
        ("process", "Erlang/OTP", false, present(!runtimes.is_empty(), &runtimes.join(", "), "none: an owner needs OTP 25 or newer, or a release with its own ERTS")),
        ("sgx", "Gramine", true, gramine.as_ref().map(|it| it.folder().display().to_string()).map_err(ToString::to_string)),
        ("sgx", "Gramine's glibc", false, (gramine.ok().and_then(|it| it.patched_libc())).map(|it| it.display().to_string()).ok_or("none, so every system call will trap: use Gramine's own packages on the owner's machine".into())),
        ("sgx", "signer", false, signer.map(|it| it.display().to_string()).ok_or("no gramine-sgx-sign: the owner's machine needs it, and it comes with Gramine".into())),
        ("sgx", "socket filter", true, landlock(true, true)),
        ("sgx", "processor", true, present(processor.contains(" sgx_lc"), "SGX with launch control", "no SGX: it takes an Intel Xeon with SGX turned on in the firmware; --simulate needs none")),
        ("sgx", "device", true, device.map(|_| "/dev/sgx_enclave".into()).map_err(|error| format!("/dev/sgx_enclave: {error}; it takes Linux 5.11, and membership of the group `sgx`"))),
        ("sgx", "quoting service", true, exists("/var/run/aesmd/aesm.socket", "install Intel's sgx-aesm-service and libsgx-aesm-ecdsa-plugin")),
        ("sgx", "certificate service", true, exists("/etc/sgx_default_qcnl.conf", "install Intel's libsgx-dcap-default-qpl, and name your PCCS there")),
        ("tdx", "launch", true, Err(confidential_vm.into())),
        ("sev-snp", "launch", true, Err(confidential_vm.into())),
    ];
    findings
        .map(|(platform, subject, essential, result)| Finding {
            platform,
            subject,
            result,
            essential,
        })
        .into()
}

fn cgroup() -> Result<String, String> {
    let controllers = Cgroup::claim().controllers();
    let missing = "none is delegated here, so a hostile workload can hide memory from its limit: \
                   run the launcher in a systemd unit with Delegate=yes";
    present(controllers.contains(&"memory"), &controllers.join(", "), missing)
}

/// The kernel pipes a dump whatever the limit on its size, unless that is 1.
fn core_dumps() -> Result<String, String> {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap_or_default();
    let fix = match (pattern.chars().next(), rustix::process::getrlimit(Resource::Core).maximum) {
        (Some('|'), Some(0)) => {
            "give the launcher a hard limit of 1 and not 0, as with LimitCORE=1"
        }
        (Some('@'), _) => "no limit holds for a socket, so name a file or a program there",
        _ => return Ok("none are made".into()),
    };
    Err(format!("kernel.core_pattern gets the registers of a workload that crashes: {fix}"))
}

fn present(is_there: bool, found: &str, missing: &str) -> Result<String, String> {
    if is_there { Ok(found.into()) } else { Err(missing.into()) }
}
