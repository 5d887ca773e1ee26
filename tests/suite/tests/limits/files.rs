//! An endless file, and one of 100G, in each place that takes a file.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use donjon_test_authority::samples;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, free_port};

use crate::{run_within, within};

fn huge(machine: &Machine, name: &str) -> String {
    File::create(machine.path(name)).unwrap().set_len(100 << 30).unwrap();
    machine.path(name)
}

#[test]
fn no_option_reads_past_its_limit() {
    let machine = Machine::default();
    machine.file("x.lua", "");
    machine.donjon(&["start", "keys", "--name", "keys"]).ok();
    let serve = format!("serve --listen 127.0.0.1:{} --users FILE", free_port());
    let options = [
        (32, "run --env-file FILE x.lua", "larger than 1M"),
        (32, "run --memory 8M --file FILE x.lua", "does not fit the memory limit of 8M"),
        (32, "verify x.lua --policy FILE", "larger than 1M"),
        (32, "connect other /nowhere --token FILE", "larger than 1M"),
        (32, &serve, "larger than 1M"),
        (32, "node keys --sname limits --cookie-file FILE", "larger than 1M"),
        (32, "passphrase --new FILE", "larger than 1M"),
        (32, "key import web FILE", "larger than 1M"),
        (32, "key import web x.lua --passin FILE", "larger than 1M"),
        (32, "key cert web FILE", "larger than 1M"),
        (32, "key decrypt web FILE", "larger than 64K"),
        (32, "measure FILE", "not a whole bundle"),
        (160, "state import keys FILE", "larger than 64M"),
        (160, "state import keys --graph FILE", "larger than 64M"),
        (544, "verify FILE", "larger than 256M"),
    ];
    let sparse = huge(&machine, "huge");
    for (megabytes, line, refusal) in options {
        run_within(megabytes, &machine, &line.replace("FILE", "/dev/zero")).fails(1, refusal);
        run_within(32, &machine, &line.replace("FILE", &sparse)).fails(1, refusal);
    }
    run_within(544, &machine, "run --memory 64G --file /dev/zero x.lua").fails(1, "may give 256M");
    machine.donjon(&["key", "gen", "whole", "--type", "ed25519"]).ok();
    run_within(128, &machine, "key sign whole /dev/zero --out signature").fails(1, "32M");
}

#[test]
fn code_and_the_files_that_it_names_are_bounded() {
    let machine = Machine::default();
    for name in ["x.lua", "x.erl", "x.escript", "x.so"] {
        huge(&machine, name);
        run_within(32, &machine, &format!("run {name}")).fails(1, "does not fit");
    }
    run_within(32, &machine, "run /dev/zero").fails(1, "not a regular file");

    let pack = || run_within(32, &machine, "pack tls --name site --pin x.toml --out bundle");
    huge(&machine, "x.toml");
    pack().fails(1, "larger than 4M");
    let site = "names = 'a'\nkey = 'a'\nbackend = '127.0.0.1:2'\ncertificate = '/dev/zero'";
    machine.file("x.toml", format!("listen = '127.0.0.1:1'\n[[site]]\n{site}"));
    pack().fails(1, "larger than 4M");
}

#[needs(evidence)]
#[test]
fn collateral_is_bounded() {
    let (machine, sample) = (Machine::default(), samples::all().pop().unwrap());
    machine.file("quote", sample.bytes());
    run_within(32, &machine, "verify quote --collateral /dev/zero").fails(1, "larger than 4M");
}

#[test]
fn a_key_file_cannot_ask_for_any_amount_of_memory() {
    let machine = Machine::default();
    machine.donjon(&["start", "keys", "--name", "keys"]).ok();
    // PKCS#8 under scrypt with N = 2^30 and r = 8, which is a terabyte, and AES-256.
    let key = [
        "3065 3051 06092a864886f70d01050d 3044",
        "3023 06092b06010401da47040b 3016 04080000000000000000 020440000000 020108 020101",
        "301d 060960864801650304012a 041000000000000000000000000000000000",
        "041000000000000000000000000000000000",
    ];
    machine.file("key", hex::decode(key.concat().replace(' ', "")).unwrap());
    machine.file("passphrase", "words");
    run_within(32, &machine, "key import a key --passin passphrase").fails(1, "more than 1G");

    let der = std::fs::read(machine.path("key")).unwrap();
    machine.donjon(&["stop", "keys"]).ok();
    machine.file("home/owner.pem", donjon_keyfiles::pem("ENCRYPTED PRIVATE KEY", &der));
    machine.donjon(&["whoami"]).fails(1, "more than 1G");
}

#[test]
fn donjons_own_files_are_bounded() {
    let machine = Machine::default();
    fs::create_dir_all(machine.home().join("enclaves/app")).unwrap();
    for (file, line) in [
        ("owner.pem", "whoami"),
        ("host.key", "whoami --host"),
        ("enclaves/app/record", "logs app"),
    ] {
        symlink(huge(&machine, "huge"), machine.home().join(file)).unwrap();
        run_within(32, &machine, line).fails(1, "is larger than");
    }
}

#[test]
fn an_endless_pipe_is_left_unread() {
    let machine = Machine::default();
    machine.file("x.lua", "");
    for (megabytes, line, refusal) in [
        (32, "run --env-file /dev/stdin x.lua", "larger than 1M"),
        (160, "state import app --graph -", "larger than 64M"),
        (288, "call app f -", "larger than 128M"),
    ] {
        let donjon = within(megabytes, &machine, line);
        let mut piped = Command::new("sh");
        piped.args(["-c", r#"yes | "$@""#, "sh"]).arg(donjon.get_program()).args(donjon.get_args());
        piped.current_dir(machine.path("")).env("DONJON_HOME", machine.home());
        Outcome::of(&mut piped, b"").fails(1, refusal);
    }
}
