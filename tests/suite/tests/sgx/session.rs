//! The whole SGX path: the enclave asks for a quote, the owner verifies it, and a secret is sent.

use donjon_client::record::{Place, Record};
use donjon_home::Home;
use donjon_test_authority::{Intel, Server};
use donjon_tests::{Machine, Outcome};

use crate::stand_in::{MRENCLAVE, SgxHost};
use crate::tap::Tap;

const NAME: &str = "safe";
const SECRET: &str = "the-combination-is-8-21-34";

struct Scene {
    host: SgxHost,
    owner: Machine,
    tap: Tap,
    intel: Intel,
    pccs: Server,
}

impl Scene {
    fn new() -> Self {
        let (owner, intel, tap) = (Machine::default(), Intel::new(), Tap::start());
        owner.donjon(&["pack", "beam", "--platform", "process", "--name", NAME, "--out", "b"]).ok();
        owner.file("keeper.erl", include_str!("keeper.erl"));
        let host = SgxHost::start(&owner.path("b"), &intel);
        tap.lead_to(&host.address, NAME);
        let scene = Self { host, owner, tap, pccs: intel.server(), intel };
        // What `pack --platform sgx` would have remembered.
        scene.edit_record(|record| {
            let packed = record.packed.as_mut().unwrap();
            packed.identity = scene.host.identity.clone();
            (packed.hardware, packed.measurement) = (true, MRENCLAVE.to_vec().into());
        });
        scene
    }

    fn edit_record(&self, edit: impl FnOnce(&mut Record)) {
        let (home, name) = (Home::at(&self.owner.home()).unwrap(), NAME.parse().unwrap());
        let mut record = Record::require(&home, &name).unwrap();
        edit(&mut record);
        record.save(&home, &name).unwrap();
    }

    /// The processor and Intel's word on it change together, and no earlier collateral is kept.
    fn become_platform(&mut self, intel: &Intel, mrenclave: [u8; 32]) {
        self.host.quote_as(intel, mrenclave);
        self.pccs = intel.server();
        donjon_home::remove_folder(&self.owner.home().join("cache/collateral")).unwrap();
    }

    fn donjon(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(self.owner.command(arguments).env("DONJON_PCCS_URL", self.pccs.url()), b"")
    }

    fn connect(&self, policy: &str) -> Outcome {
        let policy = self.owner.file("policy.toml", policy);
        self.donjon(&["connect", NAME, &self.tap.address, "--policy", &policy])
    }

    fn deploy(&self) -> Outcome {
        self.donjon(&["deploy", NAME, "--env", &format!("SECRET={SECRET}"), "keeper.erl"])
    }

    fn secret(&self) -> Outcome {
        self.donjon(&["call", NAME, "keeper:secret"])
    }
}

#[test]
fn a_secret_is_sent_after_a_quote_and_a_third_party_checks_the_receipt() {
    let scene = Scene::new();
    scene.connect(&scene.intel.policy_line()).fails(0, "NOT THE VENDOR'S ROOT");
    scene.deploy().ok();
    let result = scene.donjon(&["call", "--receipt", "receipt", NAME, "keeper:secret"]).ok();
    assert_eq!(result, format!("\"{SECRET}\""));
    scene.donjon(&["attest", NAME, "--out", "evidence"]).ok();

    // It has no PCCS: the collateral comes with the evidence.
    let auditor = Machine::default();
    let verify = |document: &str, policy: &str, claims: &[&str]| {
        let (document, policy) = (scene.owner.path(document), auditor.file("policy.toml", policy));
        auditor.donjon(&[&["verify", &document, "--json", "--policy", &policy], claims].concat())
    };
    let expecting = |it: [u8; 32]| {
        format!("{}measurements = ['{}']", scene.intel.policy_line(), hex::encode(it))
    };
    let report = verify("evidence", &expecting(MRENCLAVE), &[]).json();
    assert_eq!(report["platform"], "sgx");
    assert_eq!(report["evidence"], "test-root");
    assert_eq!(report["measurement"], hex::encode(MRENCLAVE));
    assert_eq!(report["tcb_status"], "UpToDate");
    assert_eq!(report["debug"], false);
    assert_eq!(report["owner"], scene.owner.whoami());

    let output = auditor.file("output", result);
    let claims = ["--function", "keeper:secret", "--output", &output];
    verify("receipt", &expecting(MRENCLAVE), &claims).ok();
    verify("receipt", &expecting([9; 32]), &claims).fails(3, "measurement");
    verify("receipt", "version = 1", &claims).fails(3, "Intel's root");
    auditor.file("output", "\"another\"");
    verify("receipt", &expecting(MRENCLAVE), &claims).fails(3, "other output");
}

#[test]
fn a_bad_quote_is_refused_before_anything_is_sent() {
    let mut scene = Scene::new();
    let (good, trusting) = (scene.intel.clone(), scene.intel.policy_line());
    let expect_under = |scene: &Scene, policy: &str| {
        scene.edit_record(|record| {
            record.place = Place::Connected(scene.tap.address.clone());
            record.trust.policy = Some(policy.as_bytes().to_vec().into());
        })
    };
    expect_under(&scene, &trusting);
    let handshake = scene.tap.sent_by(|| scene.donjon(&["attest", NAME, "--out", "e"]).ok());

    let another_root = Intel::new().policy_line();
    let stale = good.clone().tcb_status("OutOfDate");
    for (intel, mrenclave, policy, words) in [
        (good.clone(), MRENCLAVE, "version = 1", "Intel's root"),
        (good.clone(), MRENCLAVE, &another_root, "Intel's root"),
        (good.clone(), [0x66; 32], &trusting, &*"66".repeat(32)),
        (good.clone().debug(), MRENCLAVE, &trusting, "debug"),
        (good.clone().revoked(), MRENCLAVE, &trusting, "revoked"),
        (good.clone().foreign_quoting_enclave(), MRENCLAVE, &trusting, "quoting enclave"),
        (stale.clone(), MRENCLAVE, &trusting, "OutOfDate"),
    ] {
        scene.become_platform(&intel, mrenclave);
        expect_under(&scene, policy);
        assert_eq!(scene.tap.sent_by(|| scene.connect(policy).fails(3, words)), handshake);
        assert_eq!(scene.tap.sent_by(|| scene.deploy().fails(3, words)), handshake);
    }

    scene.become_platform(&stale, MRENCLAVE);
    scene.connect(&(trusting + "tcb_statuses = ['OutOfDate']")).ok();
    assert!(scene.tap.sent_by(|| scene.deploy().ok()) > handshake);
    assert_eq!(scene.secret().json(), SECRET);
}

#[test]
fn state_follows_the_sealing_key_and_the_owner_unlocks_it_when_that_changes() {
    let scene = Scene::new();
    scene.connect(&scene.intel.policy_line()).ok();
    scene.deploy().ok();
    scene.host.boot([1; 16]);
    assert_eq!(scene.secret().json(), SECRET);

    scene.host.boot([2; 16]);
    scene.secret().fails(1, "sealing key has changed").fails(1, "donjon unlock safe");
    scene.donjon(&["unlock", NAME]).ok();
    assert_eq!(scene.secret().json(), SECRET);

    scene.host.boot([2; 16]);
    assert_eq!(scene.secret().json(), SECRET);
}
