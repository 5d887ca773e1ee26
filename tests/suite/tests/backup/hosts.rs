//! Backups of enclaves under `serve` and `launch`, and restores onto such hosts.

use donjon_tests::{enclaves_of, eventually};

use crate::rig::{Host, Owner, copy_folder};

#[test]
fn an_enclave_moves_between_this_machine_a_server_and_a_launcher() {
    let owner = Owner::default().with_notes("");
    let (file, server) = (owner.back_up(), Host::serving(&owner, ""));
    owner.restore(&file, &format!("--force {}", server.on())).ok();
    assert!(
        std::fs::File::open(owner.folder().join("sealed")).unwrap().try_lock().is_ok(),
        "it has left"
    );
    assert_eq!(owner.note(), "saved");
    owner.write("served");

    // A machine that knows nothing of the server's state is told of it by the server.
    let (file, fresh) = (owner.back_up(), owner.afresh());
    fresh.restore(&file, &server.on()).fails(1, "replaces the state");
    assert_eq!(owner.note(), "served");

    fresh.restore(&file, "--out app.bundle").ok();
    let mut launcher = Host::launching(&fresh.path("app.bundle"));
    fresh.restore(&file, &format!("--memory 600M {}", launcher.on())).fails(1, "another bundle");
    fresh.restore(&file, &launcher.on()).ok();
    assert_eq!(fresh.note(), "served");
    fresh.write("launched");
    let file = fresh.back_up();
    fresh.write("later");
    let by_name = launcher.address.replace("127.0.0.1", "localhost");
    fresh.restore(&file, &format!("--force --on {by_name}")).ok();
    launcher.start();
    assert_eq!(fresh.note(), "launched");
    fresh.line("stop app").ok();
    drop(launcher);
    fresh.line("backup app --out other").fails(1, "must be running");
}

#[test]
fn the_state_from_before_a_restore_does_not_come_back() {
    let owner = Owner::default().with_notes("");
    let (file, sealed) = (owner.back_up(), owner.folder().join("sealed"));
    owner.line("stop app").ok();
    copy_folder(&sealed, owner.path("before").as_ref());
    owner.restore(&file, "--force").ok();
    owner.line("stop app").ok();
    copy_folder(owner.path("before").as_ref(), &sealed);
    owner.line("start lua --name app").fails(3, "older copy");
}

#[test]
fn a_restore_is_not_reported_as_a_crash() {
    let owner = Owner::default().with_notes("");
    owner.restore(&owner.back_up(), "--force").ok();
    let status = owner.line("status app").ok();
    assert!(status.contains("has been restored") && !status.contains("killed"), "{status}");
    assert_eq!(owner.line("status app --json").json()["restarts"], 0);
    assert!(!owner.line("logs app").ok().contains("killed"));
}

#[test]
fn a_restore_counts_against_a_servers_quota_only_while_it_must() {
    let owner = Owner::default().with_notes("");
    owner.line(r#"call app notes.fill "large" "a" 20"#).ok();
    let (file, tree) = (owner.back_up(), owner.home().join("trees"));
    let du = std::process::Command::new("du").args(["-sm".as_ref(), tree.as_os_str()]).output();
    let bundle: u64 =
        String::from_utf8(du.unwrap().stdout).unwrap().split('\t').next().unwrap().parse().unwrap();

    let roomy = Host::serving(&owner, &format!("--max-disk {}M", bundle + 90));
    let fresh = owner.afresh();
    for _ in 0..5 {
        fresh.restore(&file, &format!("--force {}", roomy.on())).ok();
    }
    let tight = Host::serving(&owner, &format!("--max-disk {}M", bundle + 15));
    fresh
        .restore(&file, &format!("--force {}", tight.on()))
        .fails(1, "does not fit the disk quota");
    assert_eq!(fresh.line(r#"call app notes.is_filled "large" "a" 20"#).json(), true);
}

#[test]
fn a_core_that_runs_alone_boots_no_workload_and_ends_with_its_command() {
    let owner = Owner::default();
    let mut server = Host::serving(&owner, "");
    let (served, local) = (owner.with_notes(&server.on()), Owner::default().with_notes(""));
    let boots = |owner: &Owner| owner.line("logs app").ok().matches("notes has booted").count();
    for owner in [&served, &local] {
        let before = boots(owner);
        owner.line("stop app").ok();
        let (backup, _) = owner.begin_backup();
        assert_eq!(owner.ps_entry("app")["state"], "stopped");
        drop(backup);
        owner.line("start lua --name app").ok();
        assert_eq!((owner.note(), boots(owner)), ("saved".into(), before + 1));
    }

    served.line("stop app").ok();
    let cores = |server: &Host| enclaves_of(server.daemon.as_ref().unwrap().pid()).len();
    let backup = served.begin_backup();
    assert_eq!(cores(&server), 1);
    drop(backup);
    eventually("the core ends", || (cores(&server) == 0).then_some(()));
    let _backup = served.begin_backup();
    server.start();
    assert!(!server.folder_of(&served).join("label").exists());
    assert_eq!(served.ps_entry("app")["state"], "stopped");
}
