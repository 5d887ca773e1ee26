//! A third machine checks a receipt offline, and notices any change to what it is held against.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_tests::{Machine, Outcome, Platform, platform};
use serde_json::{Value, json};

const TALLY: &str = include_str!("tally.erl");

struct Auditor {
    machine: Machine,
    host: String,
    receipt: Value,
}

impl Auditor {
    /// Takes the owner's receipt, and has an honest and a changed copy of the code.
    fn of(owner: &Machine) -> Self {
        let machine = Machine::default();
        machine.file("tally.erl", TALLY);
        fs::create_dir(machine.path("changed")).unwrap();
        machine.file("changed/tally.erl", TALLY.replace("A + B", "A - B"));
        machine.file("other", "7\n");
        let receipt = serde_json::from_slice(&fs::read(owner.path("receipt")).unwrap()).unwrap();
        Self { machine, host: owner.host_key(), receipt }
    }

    fn verify(&self, receipt: &Value, claims: &str) -> Outcome {
        self.machine.file("receipt", receipt.to_string());
        let command = format!("verify receipt --json --trust-simulated {} {claims}", self.host);
        self.machine.donjon(&command.split_whitespace().collect::<Vec<_>>())
    }

    /// Each change is a part of `claims`, what takes its place, and the subject that then differs.
    fn refuses_changes(&self, claims: &str, changes: &[[&str; 3]]) {
        for [honest, changed, subject] in changes {
            let outcome = self.verify(&self.receipt, &claims.replace(honest, changed));
            outcome.fails(3, &format!("the receipt is for other {subject}"));
        }
        // The signed claim comes first, and its signature last.
        let signed = BASE64_STANDARD.decode(self.receipt["signed"].as_str().unwrap()).unwrap();
        for offset in [signed.len() / 3, signed.len() - 1] {
            let (mut receipt, mut signed) = (self.receipt.clone(), signed.clone());
            signed[offset] ^= 1;
            receipt["signed"] = BASE64_STANDARD.encode(signed).into();
            self.verify(&receipt, claims).fails(3, "not signed by the attested enclave");
        }
    }
}

#[test]
fn a_runs_receipt_covers_all_that_went_in_and_came_out() {
    let owner = Machine::default();
    owner.file("tally.erl", TALLY);
    let run = ["run", "--receipt", "receipt", "--env", "UNIT=kg", "tally.erl", "pears"];
    assert_eq!(Outcome::of(&mut owner.command(&run), b"12\n").ok(), "pears kg 12");

    let auditor = Auditor::of(&owner);
    for (name, text) in [("in.txt", "12\n"), ("out.txt", "pears kg 12\n"), ("err.txt", "counted\n")]
    {
        auditor.machine.file(name, text);
    }
    let claims = "--code tally.erl --env UNIT=kg --arg pears \
                  --input in.txt --output out.txt --errors err.txt";
    let report = auditor.verify(&auditor.receipt, claims).json();
    let all = json!(["code", "given", "arguments", "input", "output", "errors"]);
    assert_eq!((&report["matches"], &report["status"]), (&all, &json!(0)));
    assert_eq!((&report["stateful"], &report["pinned"]), (&json!(false), &json!(false)));
    assert!(report["notes"].to_string().contains("not pinned"));
    auditor.refuses_changes(
        claims,
        &[
            ["tally.erl", "changed/tally.erl", "code"],
            ["UNIT=kg", "UNIT=g", "given"],
            ["pears", "plums", "arguments"],
            ["--arg pears", "--arg pe --arg ars", "arguments"],
            ["in.txt", "other", "input"],
            ["out.txt", "other", "output"],
            ["err.txt", "other", "errors"],
        ],
    );

    // Without its salt a subject cannot be guessed at, and the others can still be checked.
    let mut withheld = auditor.receipt.clone();
    withheld["salts"].as_object_mut().unwrap().remove("input").unwrap();
    auditor.verify(&withheld, claims).fails(3, "withheld");
    let report = auditor.verify(&withheld, &claims.replace("--input in.txt", "")).json();
    assert_eq!(report["not_compared"], json!(["input"]));
    withheld["salts"]["input"] = withheld["salts"]["output"].clone();
    auditor.verify(&withheld, claims).fails(3, "other input");

    if platform() != Platform::Hardware {
        auditor.machine.donjon(&["verify", &owner.path("receipt")]).fails(3, "not trusted");
    }
}

#[test]
fn a_calls_receipt_covers_the_code_the_function_and_the_result() {
    let owner = Machine::default();
    owner.file("tally.erl", TALLY);
    owner.donjon(&["start", "beam", "--name", "tally"]).ok();
    owner.donjon(&["deploy", "tally", "--env", "UNIT=kg", "tally.erl"]).ok();
    let result = owner.donjon(&["call", "--receipt", "receipt", "tally", "tally:add", "2", "3"]);
    owner.donjon(&["stop", "tally"]).ok();

    let auditor = Auditor::of(&owner);
    auditor.machine.file("result.json", result.ok());
    let claims = "--code tally.erl --env UNIT=kg --function tally:add --arg 2 --arg 3 \
                  --output result.json";
    let report = auditor.verify(&auditor.receipt, claims).json();
    assert_eq!(report["matches"], json!(["code", "given", "arguments", "output"]));
    assert_eq!((&report["action"], &report["stateful"]), (&json!("call"), &json!(true)));
    assert_eq!(report["owner"], owner.whoami());
    auditor.refuses_changes(
        claims,
        &[
            ["tally.erl", "changed/tally.erl", "code"],
            ["UNIT=kg", "UNIT=g", "given"],
            ["tally:add", "tally:echo", "arguments"],
            ["--arg 2 --arg 3", "--arg 3 --arg 2", "arguments"],
            ["result.json", "other", "output"],
        ],
    );

    // The same enclave has another signing key at each boot.
    owner.donjon(&["start", "beam", "--name", "tally"]).ok();
    owner.donjon(&["call", "--receipt", "receipt", "tally", "tally:add", "2", "3"]).ok();
    let mut spliced = Auditor::of(&owner).receipt;
    auditor.verify(&spliced, claims).ok();
    spliced["evidence"] = auditor.receipt["evidence"].clone();
    auditor.verify(&spliced, claims).fails(3, "not signed by the attested enclave");
}
