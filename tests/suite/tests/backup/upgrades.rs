//! An upgrade keeps what it is not told to change, and takes a release with its runtime or neither.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use donjon_test_needs::needs;
use donjon_tests::{Outcome, Platform, Process, eventually, platform, release};

use crate::rig::{Host, Owner, names_in};

const CA_BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";

impl Owner {
    /// A file of the bundle that `app` has been seen to run.
    fn packed_file(&self, place: &str) -> Option<Vec<u8>> {
        let tree = self.session_with("app").attested().identity.tree;
        fs::read(self.home().join(format!("trees/{tree}/root/{place}"))).ok()
    }

    fn with_certificates(&self, file: Option<&str>, line: &str) -> Outcome {
        let mut command = self.command(&Vec::from_iter(line.split_whitespace()));
        command.env_remove("SSL_CERT_FILE").envs(file.map(|it| ("SSL_CERT_FILE", it)));
        Outcome::of(&mut command, b"")
    }

    fn otp(&self) -> u64 {
        self.line("call app shop:otp").json().as_u64().unwrap()
    }

    fn runtime_in_record(&self) -> String {
        self.record().packed.unwrap().identity.runtime
    }

    fn runtime(&self) -> String {
        self.session_with("app").attested().identity.runtime.clone()
    }
}

fn certificates(text: &str) -> Vec<u8> {
    format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n").into()
}

#[needs(releases, newest_otp)]
#[test]
fn the_runtime_and_the_certificates_stay_when_their_sources_change_or_go() {
    let (old, new) = (release("shop-debian-erts"), release("shop-newest-erts"));
    let owner = Owner::default();
    let (tarball, ca) = (owner.path("shop.tar.gz"), owner.file("ca.pem", certificates("first")));
    fs::copy(&old, &tarball).unwrap();
    let start = "start beam --name app --runtime shop.tar.gz";
    owner.with_certificates(Some("ca.pem"), start).ok();
    let first = owner.record().packed.unwrap().identity;

    fs::copy(new, &tarball).unwrap();
    owner.file("ca.pem", certificates("second"));
    owner.with_certificates(None, "upgrade app --memory 2G").ok();
    owner.line("upgrade app --refresh").fails(1, "name the one that you mean");
    fs::remove_file(&tarball).unwrap();
    owner.line("stop app").ok();
    fs::remove_dir_all(owner.home().join("cache")).unwrap();
    owner.line(start).ok();
    owner
        .with_certificates(Some("/dev/null"), "upgrade app --memory 3G")
        .fails(0, "--certificates");
    assert_eq!(owner.session_with("app").attested().identity.tree, first.tree);

    owner.with_certificates(None, &format!("upgrade app --runtime {old}")).ok();
    assert_eq!(owner.packed_file(CA_BUNDLE), Some(certificates("first")));
    owner.with_certificates(None, "upgrade app --refresh").ok();
    assert_eq!(owner.packed_file(CA_BUNDLE), Some(certificates("second")));
    fs::remove_file(ca).unwrap();
    owner.line("upgrade app --refresh").fails(1, "--certificates");
    owner.file("other.pem", certificates("third"));
    owner.line("upgrade app --certificates other.pem").ok();
    assert_eq!(
        (owner.packed_file(CA_BUNDLE), owner.runtime()),
        (Some(certificates("third")), first.runtime)
    );

    assert_eq!(names_in(owner.home().join("trees")).len(), 1);
    owner.line("rm app").ok();
    assert_eq!(names_in(owner.home().join("trees")).len(), 0);
}

#[needs(linux)]
#[test]
fn programs_stay_as_they_were_and_donjons_own_files_do_not() {
    let (owner, script) = (Owner::default(), b"#!/bin/sh\necho first\n".to_vec());
    let start = "start beam --name app --with ./greet";
    owner.file("greet", &script);
    owner.line(start).ok();
    fs::remove_file(owner.path("greet")).unwrap();
    owner.line(start).ok();
    owner.line(&format!("upgrade app --runtime {}", donjon_tests::DEBIAN_OTP)).ok();
    owner.file("greet", "#!/bin/sh\necho second\n");

    // As if an earlier Donjon had packed it.
    let (mut record, home) = (owner.record(), donjon_local_files::Home::at(&owner.home()).unwrap());
    let (trees, identity) =
        (donjon_host::bundle::Trees::kept(&home), &mut record.packed.as_mut().unwrap().identity);
    let tree = trees.get(identity.tree).unwrap();
    let file = |place: String| {
        (place.clone(), donjon_host::bundle::FileSource::File(tree.root().join(place)))
    };
    let mut sources =
        donjon_host::bundle::Sources::from_iter(tree.files().unwrap().into_keys().map(file));
    sources
        .insert("core".into(), donjon_host::bundle::FileSource::Bytes(b"an earlier core".into()));
    identity.tree = trees.build(&sources).unwrap().digest;
    record.save(&home, &"app".parse().unwrap()).unwrap();

    owner.line("upgrade app").ok();
    assert_eq!(owner.session_with("app").attested().identity.tree, tree.digest);
    assert_eq!(owner.packed_file("bin/greet"), Some(script));
    owner.line("upgrade app --with tac").ok();
    assert!(owner.packed_file("bin/greet").is_none() && owner.packed_file("bin/tac").is_some());
}

#[needs(releases, newest_otp)]
#[test]
fn one_command_moves_to_a_release_and_its_runtime_or_to_neither() {
    let (old, new) = (release("shop-debian-erts"), release("shop-newest-erts"));
    let owner = Owner::default();
    let server = Host::serving(&owner, "");
    fs::copy(old, owner.path("first.tar.gz")).unwrap();
    owner.line(&format!("start beam --name app --runtime first.tar.gz {}", server.on())).ok();
    owner.line("deploy app first.tar.gz --env SHOP_ZONE=north").ok();
    fs::remove_file(owner.path("first.tar.gz")).unwrap();
    owner.line(r#"call app shop:put "apples" 12"#).ok();
    let (caller, before) = (owner.caller("reader", &server.address, &server.machine), owner.otp());
    let is_whole = || {
        assert_eq!(caller.line(r#"call app shop:get "apples""#).json(), 12);
        assert_eq!(owner.line("call app shop:config").json()["region"], "region-north");
    };

    owner.line(&format!("deploy app {new}")).fails(1, &format!("`donjon upgrade app {new}`"));
    owner.line("upgrade app --env A=1").fails(2, "RELEASE");
    let failed = owner.line(&format!("upgrade app {new} --env SHOP_BREAK=1"));
    let failed = failed.fails(1, "back on its earlier runtime").fails(1, "shop_break_is_set");
    assert!(!failed.stderr.contains("either"), "{failed:#?}");
    assert_eq!(owner.otp(), before);
    is_whole();

    owner.line(&format!("upgrade app {new}")).ok();
    assert!(owner.otp() > before);
    is_whole();
}

#[needs(releases, newest_otp)]
#[test]
fn a_move_to_another_runtime_that_is_killed_is_ended_by_the_next_start() {
    let (old, new) = (release("shop-debian-erts"), release("shop-newest-erts"));
    for is_broken in [false, true] {
        let owner = Owner::default();
        owner.line(&format!("start beam --name app --runtime {old}")).ok();
        owner.line(&format!("deploy app {old}")).ok();
        let (otp, runtime) = (owner.otp(), owner.runtime());
        let options = if is_broken { "--env SHOP_BREAK=1" } else { "" };
        let mut upgrade = owner.spawn(&format!("upgrade app {new} {options}"));
        eventually("it gets there", || {
            let is_reached = owner.runtime_in_record() != runtime
                && (!is_broken || owner.ps_entry("app")["state"] != "stopped");
            (is_reached || upgrade.0.try_wait().unwrap().is_some()).then_some(())
        });
        drop(upgrade);
        owner.line("start beam --name app").ok();
        // On a busy machine the sound one may get through before it is killed.
        let is_back = owner.otp() == otp;
        assert!(is_back == (owner.runtime() == runtime) && (is_back || !is_broken));
        assert!(!owner.folder().join("unfinished").exists());
    }
}

#[needs(linux, releases, newest_otp)]
#[test]
fn an_interrupted_move_to_a_bundle_that_the_host_then_refuses_is_taken_back() {
    let (old, new) = (release("shop-debian-erts"), release("shop-newest-erts"));
    let owner = Owner::default();
    let mut server = Host::serving(&owner, "");
    owner.line(&format!("start beam --name app --runtime {old} {}", server.on())).ok();
    owner.line(&format!("deploy app {old}")).ok();
    let otp = owner.otp();
    let arguments = ["upgrade", "app", &new, "--memory", "2G", "--before", "sleep 1000"];
    let mut upgrade = Process::spawn(owner.command(&arguments).stderr(Stdio::piped()));
    let mut said = BufReader::new(upgrade.0.stderr.take().unwrap()).lines();
    assert!(said.any(|line| line.unwrap().contains("waiting for the command of --before")));
    drop(upgrade);

    let arguments = server.arguments.clone();
    server.arguments = format!("{arguments} --max-memory 512M");
    server.start();
    let undecided = owner.runtime_in_record();
    owner.line("start beam --name app").fails(1, "is unfinished");
    assert_eq!(owner.runtime_in_record(), undecided);
    let enough_for_the_old = if platform() == Platform::Vm { "4G" } else { "1G" };
    server.arguments = format!("{arguments} --max-memory {enough_for_the_old}");
    server.start();
    owner.line("start beam --name app").fails(0, "is taken back");
    assert_eq!(owner.otp(), otp);
}
