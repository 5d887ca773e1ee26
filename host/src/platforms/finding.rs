//! One line of `donjon doctor`.

use donjon_launcher::jail;

pub struct Finding {
    pub subject: &'static str,
    /// What was found, or what is missing and how to get it.
    pub result: Result<String, String>,
    /// Whether nothing runs on the platform without it.
    pub is_essential: bool,
}

impl Finding {
    pub fn essential(subject: &'static str, result: Result<String, String>) -> Self {
        Self { subject, result, is_essential: true }
    }

    pub fn optional(subject: &'static str, result: Result<String, String>) -> Self {
        Self { subject, result, is_essential: false }
    }
}

pub(super) fn present(is_there: bool, found: &str, missing: &str) -> Result<String, String> {
    if is_there { Ok(found.into()) } else { Err(missing.into()) }
}

/// Whether Landlock can confine an enclave that connects to ports.
pub(super) fn landlock(makes_unix_sockets: bool) -> Result<String, String> {
    let version = jail::landlock_version();
    match jail::missing_protection(version, true, makes_unix_sockets) {
        None => Ok(format!("Landlock version {version}")),
        Some(missing) => {
            Err(format!("{missing} or newer, with `landlock` in the kernel's lsm= list"))
        }
    }
}
