//! The owner's key under a passphrase.

use std::process::Command;

use donjon_tests::Outcome;

use crate::app::App;

#[test]
fn a_passphrase_guards_the_key_and_openssl_opens_it() {
    let app = App::with_probe(&[]);
    let (owner, key) = (app.whoami(), app.home().join("owner.pem"));
    let (first, second) = (app.file("first", "correct horse\n"), app.file("second", "staple\n"));
    let with = |passphrase: &str, arguments: &[&str]| {
        Outcome::of(app.command(arguments).env("DONJON_PASSPHRASE_FILE", passphrase), b"")
    };
    let openssl = |passphrase: &str| {
        let options = ["pkey", "-text_pub", "-noout", "-passin", &format!("file:{passphrase}")];
        Outcome::of(Command::new("openssl").args(options).arg("-in").arg(&key), b"")
    };

    app.donjon(&["passphrase", "--new", &app.file("empty", "\n")]).fails(1, "is empty");
    app.donjon(&["passphrase", "--new", &first]).ok();
    with(&second, &["call", "app", "probe:otp"]).fails(1, "wrong passphrase");
    let printed = openssl(&first).ok().replace([':', ' ', '\n'], "");
    assert!(printed.ends_with(owner.strip_prefix("ed25519:").unwrap()), "{printed}");
    assert_ne!(openssl(&second).status, 0);

    // A restart needs no owner, and so no passphrase.
    app.kill();
    app.wait_for_state("running");
    with(&first, &["call", "app", "probe:otp"]).ok();

    with(&second, &["passphrase", "--remove"]).fails(1, "wrong passphrase");
    with(&first, &["passphrase", "--new", &second]).ok();
    with(&first, &["whoami"]).fails(1, "wrong passphrase");
    with(&second, &["passphrase", "--remove"]).ok();
    assert_eq!(app.whoami(), owner);
}
