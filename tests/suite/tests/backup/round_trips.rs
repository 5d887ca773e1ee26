//! What is backed up comes back, from the file and the owner's key alone.

use std::fs;
use std::io::Read;

use donjon_test_needs::needs;
use donjon_tests::{eventually, platform, release};

use crate::rig::{Owner, flip, names_in};

#[needs(releases)]
#[test]
fn a_release_comes_back_on_a_fresh_machine_without_its_tarball() {
    let shop = release("shop-debian-erts");
    let owner = Owner::default();
    fs::copy(shop, owner.path("shop.tar.gz")).unwrap();
    owner.line("start beam --name app --runtime shop.tar.gz --memory 900M").ok();
    owner.line("deploy app shop.tar.gz --env SHOP_ZONE=north").ok();
    owner.line(r#"call app shop:put "apples" 12"#).ok();
    fs::remove_file(owner.path("shop.tar.gz")).unwrap();
    fs::remove_dir_all(owner.home().join("cache")).unwrap();
    let (file, fresh) = (owner.back_up(), owner.afresh());
    owner.line(r#"call app shop:put "apples" 0"#).ok();

    fresh.restore(&file, "").ok();
    assert_eq!(fresh.line(r#"call app shop:get "apples""#).json(), 12);
    assert_eq!(fresh.line("call app shop:config").json()["region"], "region-north");
    assert_eq!(fresh.record().packed.unwrap().identity, owner.record().packed.unwrap().identity);
    let audit = fresh.line("audit app").ok();
    assert!(audit.contains(" backup") && audit.contains(" restore"), "{audit}");

    // It is sealed to the new host, and resumes without its owner.
    donjon_tests::kill(fresh.pid("app"));
    assert_eq!(fresh.line(r#"call app shop:get "apples""#).json(), 12);
}

#[test]
fn each_kind_comes_back_from_a_stopped_enclave() {
    for kind in ["keys", "tls", "native"] {
        let owner = Owner::default();
        owner.line(&format!("start {kind} --name app --unlock owner")).ok();
        let key = (kind != "native").then(|| {
            owner.line("key gen web --type p256 --in app").ok();
            owner.line("key pub web --in app").ok()
        });
        owner.line("grant app reader --allow audit:* --out token").ok();
        owner.line("stop app").ok();
        let (file, fresh) = (owner.back_up(), owner.afresh());
        assert_eq!(owner.ps_entry("app")["state"], "stopped");

        let refused = fresh.restore(&file, "").fails(1, "--force");
        assert!(refused.stderr.contains("reader: audit:*"), "{refused:#?}");
        assert!(!fresh.folder().exists());
        fresh.restore(&file, "--force").ok();
        assert!(fresh.line("grants app").ok().contains("reader"));
        key.inspect(|key| assert_eq!(&fresh.line("key pub web --in app").ok(), key));
    }
}

#[test]
fn a_backup_is_of_one_moment_however_long_it_takes() {
    let owner = Owner::default().with_notes("");
    let sealed = owner.folder().join("sealed");
    let segments = || {
        let mut names = names_in(&sealed);
        names.retain(|it| it.starts_with("volume-") && !it.contains("reserve"));
        names
    };
    // So much makes for large segments, which are otherwise removed a piece at a time.
    owner.line(r#"call app notes.fill "large" "a" 80"#).ok();
    let (mut backup, mut bytes) = owner.begin_backup();
    let held = segments();

    owner.write("later");
    owner.line(r#"call app notes.remove "large""#).ok();
    owner.line(r#"call app notes.fill "later" "b" 40"#).ok();
    if !platform().is_sgx() {
        // Once these have gone, so would the earlier ones have.
        let later =
            eventually("it is sealed", || Some(&segments() - &held).filter(|it| it.len() > 1));
        owner.line(r#"call app notes.remove "later""#).ok();
        eventually("space is given back", || (!later.is_subset(&segments())).then_some(()));
    }
    backup.0.stdout.take().unwrap().read_to_end(&mut bytes).unwrap();
    assert!(backup.0.wait().unwrap().success());
    if !platform().is_sgx() {
        eventually("what was held goes too", || (!held.is_subset(&segments())).then_some(()));
    }

    let file = owner.file("app.backup", bytes);
    owner.restore(&file, "").fails(1, "replaces the state");
    assert_eq!(owner.note(), "later");
    owner.restore(&file, "--force").ok();
    assert_eq!(owner.note(), "saved");
    assert_eq!(owner.line(r#"call app notes.is_filled "large" "a" 80"#).json(), true);
    assert_eq!(owner.line(r#"call app notes.read "later""#).json(), false);
    assert!(!owner.folder().join("incoming").exists());
}

#[test]
fn a_backup_is_made_while_the_host_takes_no_writes() {
    let owner = Owner::default().with_notes("");
    owner.back_up();
    let refusing = owner.refuse_writes("app");
    owner.line("grant app lost --allow call:* --out token").fails(1, "cannot write");
    let (file, fresh) = (owner.back_up(), owner.afresh());
    drop(refusing);
    fresh.restore(&file, "--memory 700M").ok();
    assert_eq!(fresh.note(), "saved");
    assert_eq!(fresh.record().packed.unwrap().identity.limits.memory, 700 << 20);
}

#[test]
fn damage_on_the_host_never_takes_the_place_of_a_good_backup() {
    let owner = Owner::default().with_notes("");
    owner.line(r#"call app notes.fill "large" "a" 3"#).ok();
    let (file, sealed) = (owner.back_up(), owner.folder().join("sealed"));
    let good = fs::read(&file).unwrap();
    let largest = |prefix: &str| {
        let names = names_in(&sealed).into_iter();
        let names = names.filter(|it| it.starts_with(prefix) && !it.contains("reserve"));
        names.map(|it| sealed.join(it)).max_by_key(|it| it.metadata().unwrap().len()).unwrap()
    };

    let (journal, before) = (largest("journal-"), names_in(owner.path("")));
    flip(&journal, 100);
    owner.line("backup app --out app.backup").fails(3, "is damaged");
    flip(&journal, 100);
    assert!(fs::read(&file).unwrap() == good && names_in(owner.path("")) == before);

    // Only `process` keeps the data folder in segments.
    if !platform().is_sgx() {
        flip(largest("volume-"), 1 << 20);
        owner.line("backup app --out app.backup").fails(1, "app.backup.damaged");
        assert!(fs::read(&file).unwrap() == good);
        owner.restore("app.backup.damaged", "--force").ok();
        assert_eq!(owner.note(), "saved");
    }
}
