//! What `sgx` needs of a host.

use std::fs::{self, File};
use std::path::Path;

use super::{DEVICE, Gramine};
use crate::platforms::finding::{Finding, landlock, present};

pub fn examine() -> Vec<Finding> {
    let exists = |path: &str, fix: &str| {
        present(Path::new(path).exists(), path, &format!("no {path}: {fix}"))
    };
    let gramine = Gramine::find().map(|it| it.folder().display().to_string());
    let processor = present(
        fs::read_to_string("/proc/cpuinfo").unwrap_or_default().contains(" sgx_lc"),
        "SGX with launch control",
        "no SGX: it takes an Intel Xeon with SGX turned on in the firmware; --simulate needs none",
    );
    let device = File::options().read(true).write(true).open(DEVICE).map_err(|error| {
        format!("{DEVICE}: {error}; it takes Linux 5.11, and membership of the group `sgx`")
    });
    let quoting = exists(
        "/var/run/aesmd/aesm.socket",
        "install Intel's sgx-aesm-service and libsgx-aesm-ecdsa-plugin",
    );
    let certificates = exists(
        "/etc/sgx_default_qcnl.conf",
        "install Intel's libsgx-dcap-default-qpl, and name your PCCS there",
    );
    vec![
        Finding::essential("Gramine", gramine.map_err(|it| it.to_string())),
        Finding::essential("socket filter", landlock(true)),
        Finding::essential("processor", processor),
        Finding::essential("device", device.map(|_| DEVICE.into())),
        Finding::essential("quoting service", quoting),
        Finding::essential("certificate service", certificates),
    ]
}
