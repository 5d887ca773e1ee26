//! What a backup must not give to a thief, a caller, a host, or the owner of a pinned enclave.

use std::fs;
use std::time::Duration;

use donjon_admin::Opening;
use donjon_admin::backup::BackupReader;
use donjon_protocol::backup::{BackupRequest, Piece};
use donjon_protocol::crypto::{Digest, Nonce, Secret};
use donjon_protocol::evidence::{EvidenceKind, Tee};
use donjon_protocol::hosting::{Restore, Task};
use donjon_protocol::session::Request;
use donjon_session::host_client::HostClient;
use donjon_session::{Address, Error, Session};
use donjon_tests::eventually;

use crate::rig::{Host, Owner, flip, free_address, names_in};

/// As a client would that skips the command's own checks.
fn ask_for_backup(mut session: Session) -> Error {
    session.submit(Request::Backup(BackupRequest)).unwrap();
    let (_, answer) = eventually("it answers", || session.poll(Duration::from_secs(1)).unwrap());
    answer.unwrap_err()
}

fn order_restore(owner: &Owner, key: &Secret, host: &Host) -> donjon_session::Result<HostClient> {
    let label = owner.record().packed.unwrap().label;
    let order =
        Restore { id: Nonce::random(), label: Digest::of(&label), size: 4, may_replace: true };
    let host_client = HostClient::connect(&Address::parse(&host.address))?;
    let no_bundle = || -> donjon_session::Result<fs::File> { unreachable!("the host has it") };
    let mut host_client = host_client.order_with_bundle(
        key,
        &[],
        Task::Restore(order),
        &label,
        no_bundle,
        |_, _| (),
    )?;
    host_client.await_go_ahead().map(|()| host_client)
}

#[test]
fn a_backup_that_is_cut_or_changed_is_refused_before_anything_changes() {
    let owner = Owner::default().with_notes("");
    let (file, fresh) = (owner.back_up(), owner.afresh());
    owner.write("later");
    let good = fs::read(&file).unwrap();
    let refused = |problem: &str| {
        owner.restore(&file, "--force").fails(1, problem);
        fresh.restore(&file, "--force").fails(1, problem);
    };
    for offset in [200, good.len() / 2, good.len() - 100, good.len() - 1] {
        flip(&file, offset as u64);
        refused("the backup is ");
        flip(&file, offset as u64);
    }
    // The last frame has 24 bytes.
    for cut in [1, 24, good.len() / 2] {
        fs::write(&file, &good[..good.len() - cut]).unwrap();
        refused("cut short");
    }
    fs::write(&file, [&good[..], b"x"].concat()).unwrap();
    refused("damaged");
    fs::write(&file, "").unwrap();
    refused("not a backup");
    assert_eq!(owner.note(), "later");
    assert!(names_in(fresh.home()).is_subset(&["enclaves", "owner.pem"].map(Into::into).into()));
    assert!(!fresh.folder().exists());
}

#[test]
fn a_backup_opens_only_with_its_owners_key_and_under_its_name() {
    let owner = Owner::default().with_notes("");
    owner.line("grant app a-callers-name --allow call:* --out token").ok();
    let (file, thief) = (owner.back_up(), Owner::default());
    let mut bytes = fs::read(&file).unwrap();
    let text = String::from_utf8_lossy(&bytes).into_owned();
    assert!(
        !["a-callers-name", "journal-", "sealed root", "ELF\x02\x01"]
            .iter()
            .any(|it| text.contains(it))
    );

    thief.restore(&file, "--force").fails(1, "owner's key");
    let (own, stolen) = (thief.owner_key().public_key().0, owner.owner_key().public_key().0);
    thief.restore(&file, "--force").fails(3, "belongs to");
    let at = bytes.windows(32).position(|it| it == stolen).unwrap();
    bytes[at..at + 32].copy_from_slice(&own);
    thief.restore(&thief.file("relabelled", bytes), "--force").fails(1, "damaged");
    owner.line("restore other app.backup --force").fails(1, "no other name");
}

#[test]
fn a_caller_gets_no_backup() {
    let address = free_address();
    let owner = Owner::default().with_notes(&format!("--listen {address}"));
    let caller = owner.caller("reader", &address, &owner);
    caller.line("backup app --out stolen").fails(3, "only the owner");
    assert!(ask_for_backup(caller.session_with("app")).is_refusal());
    assert!(!fs::exists(caller.path("stolen")).unwrap());
}

#[test]
fn a_pinned_enclave_is_neither_backed_up_nor_restored() {
    let earlier = Owner::default().with_notes("");
    let (file, owner) = (earlier.back_up(), earlier.afresh());
    let host = Host::serving(&owner, "");
    owner
        .line(&format!("start lua --name app --pin {} {}", earlier.path("notes.lua"), host.on()))
        .ok();
    owner.write("pinned");

    owner.line("backup app --out app.backup").fails(3, "pinned");
    let refusal = ask_for_backup(owner.session_with("app"));
    assert!(refusal.is_refusal() && refusal.to_string().contains("pinned"), "{refusal}");
    owner.restore(&file, "--force").fails(3, "pinned");
    let refusal = order_restore(&owner, &owner.owner_key(), &host).err().unwrap();
    assert!(refusal.is_refusal() && refusal.to_string().contains("pinned"), "{refusal}");
    assert_eq!(owner.note(), "pinned");
}

#[test]
fn a_restore_revives_no_grant_that_this_machine_has_seen_revoked() {
    let address = free_address();
    let owner = Owner::default().with_notes(&format!("--listen {address}"));
    let [revoked, kept] = ["revoked", "kept"].map(|name| owner.caller(name, &address, &owner));
    let file = owner.back_up();
    owner.line("revoke app revoked").ok();
    owner.write("later");

    owner.restore(&file, "--force").fails(0, "`revoked` in this state was revoked");
    revoked.ask_for_note().fails(3, "revoked");
    assert_eq!(kept.note(), "saved");
}

#[test]
fn the_local_token_of_a_lost_machine_is_not_revived() {
    let (lost, address) = (Owner::default().with_notes(""), free_address());
    let (file, fresh) = (lost.back_up(), lost.afresh());
    fresh.restore(&file, &format!("--listen {address}")).ok();
    let connect = |holder: &Owner| {
        let (token, key) = (holder.folder().join("local.token"), fresh.host_key());
        let options = format!("--token {} --trust-simulated {key}", token.display());
        let caller = Owner::default();
        caller.line(&format!("connect app {address} {options}"));
        caller.ask_for_note()
    };
    connect(&lost).fails(3, "no grant");
    assert_eq!(connect(&fresh).json(), "saved");
}

#[test]
fn neither_a_policy_nor_trust_in_a_host_comes_from_a_backup() {
    let owner = Owner::default();
    let (host, policy) = (Host::serving(&owner, ""), owner.file("policy.toml", "version = 1\n"));
    let owner = owner.with_notes(&format!("{} --policy {policy}", host.on()));
    assert!(owner.record().trust.policy.is_some());
    let (file, fresh) = (owner.back_up(), owner.afresh());
    owner.write("later");

    fresh.restore(&file, &format!("--force --on {}", host.address)).fails(3, "--trust-simulated");
    assert_eq!(owner.note(), "later");
    fresh.restore(&file, &format!("--force {}", host.on())).ok();
    assert!(fresh.record().trust.policy.is_none());
}

#[test]
fn a_simulated_platforms_backup_never_opens_on_hardware() {
    let owner = Owner::default().with_notes("--platform process");
    let (file, fresh) = (owner.back_up(), owner.afresh());
    fresh.restore(&file, "--force --platform sgx").fails(3, "never opens on hardware");
    assert!(!fresh.folder().exists());

    // As `start --platform sgx` would have left it.
    let (mut record, home) = (owner.record(), donjon_local_files::Home::at(&fresh.home()).unwrap());
    record.packed.as_mut().unwrap().evidence = EvidenceKind::Hardware(Tee::Sgx);
    record.save(&home, &"app".parse().unwrap()).unwrap();
    fresh.restore(&file, "--force").fails(3, "never opens on hardware");
    assert_eq!(names_in(fresh.folder()), ["record".into()].into());
}

#[test]
fn a_host_that_only_claims_to_have_restored_is_noticed() {
    let owner = Owner::default().with_notes("");
    let file = fs::File::open(owner.back_up()).unwrap();
    let (_, head) = BackupReader::open(file, &owner.owner_key()).unwrap();
    // What the command does once the host says that the files are in place. The host runs on with
    // the original, which has all that the backup has.
    let mut enclave = owner.enclave_named("app");
    enclave.expect_backup(&head.summary.mark).unwrap();
    let refusal = enclave.open(Opening::Always).err().unwrap();
    assert!(refusal.is_refusal() && refusal.to_string().contains("older copy"), "{refusal}");
}

#[test]
fn a_host_takes_files_only_from_the_owner_and_only_into_the_sealed_folder() {
    let owner = Owner::default();
    owner.line("pack lua --name app --out app.bundle").ok();
    let host = Host::launching(&owner.path("app.bundle"));
    owner.line(&format!("connect app {} {}", host.address, host.trust())).ok();
    owner.deploy_notes();
    assert!(order_restore(&owner, &Secret::random(), &host).err().unwrap().is_refusal());

    let attempts: [&[(&str, &str)]; 5] = [
        &[("../label", "four")],
        &[("/root", "four")],
        &[("root", "more than four")],
        &[("root", "few")],
        &[("root", "1"), ("other", "2"), ("root", "34")],
    ];
    for pieces in attempts {
        let mut host_client = order_restore(&owner, &owner.owner_key(), &host).unwrap();
        let sent = pieces.iter().try_for_each(|(file, text)| {
            host_client
                .send_piece(Piece { file: (*file).into(), bytes: text.as_bytes().to_vec().into() })
        });
        assert!(sent.and_then(|()| host_client.end_restore()).is_err(), "{pieces:?}");
    }
    assert_eq!(owner.note(), "saved");
    assert!(!host.machine.home().join("enclaves/app/incoming").exists());
}
