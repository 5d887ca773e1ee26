//! No command destroys a key or a file, or lays a secret open, without being told to.

use crate::store::Store;

/// Runs `donjon` at a terminal, types the answer, and gives what was shown.
fn at_terminal(store: &Store, line: &str, answer: &str) -> (i32, String) {
    let script = format!("echo {answer} | script -qec \"$0 {line}\" /dev/null");
    let outcome = store.sh(&script);
    (outcome.status, outcome.stdout)
}

#[test]
fn rm_lists_the_keys_and_asks() {
    let store = Store::start();
    store.sh("donjon key gen web --type p256; donjon key gen mail --type ed25519").ok();
    for state in ["running", "stopped"] {
        for line in ["rm keys", "rm keys --forget"] {
            let told = store.machine.line(line).fails(1, "`donjon rm keys --force`").stderr;
            assert!(told.contains("web (") && told.contains("mail ("), "{told}");
        }
        let (status, shown) = at_terminal(&store, "rm keys", "n");
        assert!(status == 1 && shown.contains("web (") && shown.contains("[y/N]"), "{shown}");
        assert_eq!(store.machine.ps_entry("keys")["state"], state);
        store.sh("donjon stop keys").ok();
    }
    store.sh("donjon key sign web message --out signature").ok();
    assert_eq!(at_terminal(&store, "rm keys", "Y").0, 0);
    assert!(store.machine.ps_entry("keys").is_null());

    store
        .sh("donjon key gen web --type p256; donjon stop keys; rm home/enclaves/keys/sealed/j*")
        .ok();
    store.machine.line("rm keys").fails(1, "may hold private keys");
    store.sh("donjon rm keys --force; donjon start keys --name keys; donjon rm keys").ok();
}

#[test]
fn key_delete_asks_at_a_terminal() {
    let store = Store::start();
    store.sh("for it in a b c; do donjon key gen $it --type p256; done").ok();
    assert_eq!(at_terminal(&store, "key delete a", "").0, 1);
    assert_eq!(at_terminal(&store, "key delete b", "yes").0, 0);
    assert_eq!(at_terminal(&store, "key delete c --force", "n").0, 0);
    assert_eq!(store.labels(), ["a"]);
}

#[test]
fn a_secret_is_private_whatever_file_was_there() {
    let store = Store::start();
    store
        .sh("donjon key gen web --type rsa2048; donjon key pub web > public
            openssl pkeyutl -encrypt -pubin -inkey public -in message -out sealed \\
                -pkeyopt rsa_padding_mode:oaep -pkeyopt rsa_oaep_md:sha256")
        .ok();
    for command in ["grant keys nginx --allow sign:web", "key decrypt web sealed"] {
        let script = format!(
            "rm -f file other link; echo old > file; chmod 644 file; ln file other; ln -s file link
             exec 3< file; donjon {command} --out link
             stat -c %a file; cat other - <&3; test -L link; test $(wc -c < file) -gt 10
             test -n \"$(donjon {command} --out /dev/stdout)\""
        );
        assert_eq!(store.sh(&script).ok(), "600\nold\nold", "{command}");
    }
    assert_eq!(store.read("file"), store.read("message"));
}

#[test]
fn a_result_never_overwrites_its_input() {
    let store = Store::start();
    store.sh("donjon key gen web --type rsa2048; ln message alias; echo 'print(1)' > a.lua").ok();
    for line in [
        "key sign web message --out message",
        "key sign web message --out ./alias",
        "key decrypt web message --out message",
        "run --receipt a.lua a.lua",
        "run --receipt message --file message a.lua",
        "pack lua --name a --pin a.lua --expose f --out a.lua",
    ] {
        store.machine.line(line).fails(2, "would overwrite its input");
    }
    assert_eq!(store.sh("cat message a.lua").ok(), "what was agreed\nprint(1)");
}

#[test]
fn no_result_overwrites_a_private_key() {
    let store = Store::start();
    store
        .sh("donjon key gen web --type p256; openssl genpkey -algorithm ed25519 -out old.key")
        .ok();
    let before = [store.read("old.key"), store.read("home/owner.pem")];
    for line in [
        "key pub web --out home/owner.pem",
        "key csr web --dns example.org --out old.key",
        "grant keys nginx --allow sign:web --out old.key",
        "audit keys --out old.key",
        "pack keys --name other --out old.key",
    ] {
        store.machine.line(line).fails(2, "holds a private key");
    }
    assert_eq!([store.read("old.key"), store.read("home/owner.pem")], before);
}
