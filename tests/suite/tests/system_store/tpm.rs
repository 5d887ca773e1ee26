//! The host's key and the owner's key as credentials, with `systemd-creds` and a TPM in software.

use donjon_test_needs::needs;

use crate::guide;
use crate::install::assert_signs;
use crate::system::{RESTART_STORE, System};

const HOME: &str = "/var/lib/donjon-store/keys";
const OWNER: &str = "/run/root/.local/state/donjon";
const INSTALL: &str = "donjon system install; donjon key gen web --type p256";
/// The kernel frees what a program leaves in a real TPM.
const RESOURCE_MANAGER: &str = r#"#!/bin/sh
for kind in -t -l -s; do tpm2_flushcontext -T "$SYSTEMD_TPM2_DEVICE" $kind >/dev/null 2>&1; done
exec /usr/bin/systemd-creds "$@"
"#;

fn system() -> System {
    let system = System::new();
    system.write("/run/bin/systemd-creds", RESOURCE_MANAGER);
    system.sh("chmod +x /run/bin/systemd-creds").ok();
    system
}

/// Starts a new TPM, in place of any before it.
fn new_tpm(system: &System) {
    system.sh("! test -e /run/tpm/pid || swtpm_ioctl --tcp :2322 -s").ok();
    system.until("! pgrep swtpm");
    let start = "rm -rf /run/tpm; mkdir /run/tpm
        swtpm socket --tpm2 --tpmstate dir=/run/tpm --pid file=/run/tpm/pid --daemon \
            --server type=tcp,port=2321 --ctrl type=tcp,port=2322 \
            --flags not-need-init,startup-clear &>/dev/null";
    system.sh(start).ok();
}

/// The files that hold either key in the clear.
fn keys_on_disk(system: &System) -> usize {
    let places = format!("{HOME} {OWNER} /etc/donjon --exclude-dir cache --exclude bundle");
    let found = format!("grep -rlaP 'BEGIN PRIVATE KEY|^.{{0,2}}host key' {places} || true");
    system.sh(&format!("export LC_ALL=C; {found}")).ok().lines().count()
}

#[needs(root, tpm)]
#[test]
fn a_copy_of_the_disk_opens_no_key_without_the_tpm() {
    let system = system();
    new_tpm(&system);
    system.sh(INSTALL).fails(0, "export-owner-key");
    assert_eq!(keys_on_disk(&system), 0);
    system.sh(RESTART_STORE).ok();
    assert_signs(&system, "www-data");
    let verify = "systemd-analyze verify --man=no --recursive-errors=no donjon-store@keys.service";
    let verified = system.sh(verify);
    assert!(verified.status == 0 && !verified.stderr.contains("donjon"), "{verified:?}");

    // The thief has every file, is root, and has a TPM of their own.
    system.sh("systemctl stop donjon-store@keys.service").ok();
    new_tpm(&system);
    let launch = "donjon launch /etc/donjon/keys/bundle --listen /run/stolen";
    system.sh(&format!("DONJON_HOME={HOME} {launch}")).fails(1, "cannot decrypt");
    for command in ["whoami", "system export-owner-key", "system install", "unlock keys"] {
        system.sh(&format!("donjon {command}")).fails(1, "cannot decrypt");
    }
    assert_eq!(keys_on_disk(&system), 0);
}

#[needs(root, tpm)]
#[test]
fn keys_in_the_clear_move_to_the_tpm_and_stay_the_same() {
    let system = system();
    system.sh(INSTALL).fails(0, "no TPM can be used");
    let keys =
        || system.sh(&format!("donjon whoami; DONJON_HOME={HOME} donjon whoami --host")).ok();
    let before = keys();
    new_tpm(&system);
    system.sh("donjon system install --no-tpm").ok();
    assert_eq!(keys_on_disk(&system), 2);

    system.sh("donjon system install").ok();
    assert_eq!((keys_on_disk(&system), keys()), (0, before));
    system.sh(RESTART_STORE).ok();
    assert_signs(&system, "www-data");

    system.sh("donjon rm keys --force").ok();
    assert_eq!(system.sh("find /etc/donjon /etc/systemd -name '*keys*' -path '*donjon*'").ok(), "");
    system.sh(INSTALL).ok();
    assert_signs(&system, "www-data");
}

#[needs(root, tpm)]
#[test]
fn the_exported_key_brings_the_store_back_after_the_tpm_is_lost() {
    let system = system();
    new_tpm(&system);
    system.sh(INSTALL).ok();
    system.sh(&guide::block("export-owner-key")).ok();
    system.sh("systemctl stop donjon-store@keys.service").ok();

    new_tpm(&system);
    system.sh(&format!("cp owner.pem {OWNER}; donjon system install")).fails(0, "new host key");
    assert_eq!(keys_on_disk(&system), 0);
    system.sh(RESTART_STORE).ok();
    assert_signs(&system, "www-data");
}

#[needs(root, tpm)]
#[test]
fn no_credential_and_no_backup_of_the_owners_key_is_destroyed() {
    let system = system();
    new_tpm(&system);
    system.sh(INSTALL).ok();
    system.sh("donjon system export-owner-key > real; echo secret > passphrase").ok();
    let exported = || system.sh("donjon system export-owner-key | cmp - real").ok();

    // As 0.1.0 does, which finds no key.
    system.sh(&format!("openssl genpkey -algorithm ed25519 -out {OWNER}/owner.pem")).ok();
    for command in ["system install", "passphrase --new passphrase", "system export-owner-key"] {
        system.sh(&format!("donjon {command}")).fails(1, "hold different owner's keys");
    }
    system.sh(&format!("rm {OWNER}/owner.pem")).ok();
    exported();

    for link in ["ln", "ln -s"] {
        let linked = format!("cp real {OWNER}/backup; {link} {OWNER}/backup {OWNER}/owner.pem");
        system.sh(&format!("{linked}; donjon system install")).fails(0, "was a link");
        system.sh(&format!("cmp real {OWNER}/backup && test ! -e {OWNER}/owner.pem")).ok();
    }

    system.sh(&format!("cp {OWNER}/owner.pem.cred earlier; cp real {OWNER}/owner.pem")).ok();
    new_tpm(&system);
    system.sh("donjon system install").fails(0, "is kept as");
    system.sh(&format!("cmp earlier {OWNER}/owner.pem.cred.old1")).ok();
    exported();
}
