//! Files as editors and shells save them.

use std::process::Command;

use donjon_tests::{Daemon, Outcome, free_port};

use crate::kept::Kept;

/// As Notepad saves it, and as PowerShell's `>` does.
fn windows_forms(text: &str) -> [Vec<u8>; 2] {
    let text = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    [text.clone().into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}

#[test]
fn each_text_file_reads_alike_from_windows() {
    let kept = Kept::each().next().unwrap();
    kept.upgrade("keys");
    kept.upgrade("replica");
    kept.file("prod.env", "A=café\nB='two words'");
    kept.file("show.lua", "print(os.getenv('A'), os.getenv('B'))");
    kept.file("encrypted.pem", kept.text("locked/owner.pem"));
    let socket = kept.path("home/enclaves/keys/callers/socket");
    let import = || {
        kept.run("key import new encrypted.pem --passin passphrase --in keys").ok();
        let public = kept.run("key pub new");
        kept.run("key delete new").ok();
        public
    };
    let readers: [(&str, &dyn Fn() -> Outcome); 9] = [
        ("prod.env", &|| kept.run("run --env-file prod.env show.lua")),
        ("policy.toml", &|| kept.run_in("stranger", "verify key.json --policy policy.toml")),
        ("key.json", &|| kept.run("verify key.json")),
        ("call.out", &|| kept.run("verify call.json --output call.out")),
        ("sites.toml", &|| kept.run("pack tls --name site --pin sites.toml --out /dev/null")),
        ("signer.token", &|| {
            kept.run_in("bearer", &format!("connect keys {socket} --token signer.token --json"));
            kept.run_in("bearer", "key pub web")
        }),
        ("passphrase", &import),
        ("encrypted.pem", &import),
        ("home/owner.pem", &|| kept.run("whoami")),
    ];
    for (file, read) in readers {
        let clean = read().ok();
        for form in windows_forms(&kept.text(file)) {
            let _ = std::fs::remove_dir_all(kept.path("bearer"));
            kept.file(file, form);
            assert_eq!(read().ok(), clean, "{file}");
        }
    }
}

#[test]
fn a_users_file_from_powershell_admits_its_users() {
    let kept = Kept::each().next().unwrap();
    let [_, users] = windows_forms(&kept.text("users"));
    kept.file("users", users);
    let address = format!("127.0.0.1:{}", free_port());
    let serve = kept.command_in("other", &format!("serve --listen {address} --users users"));
    let _server = Daemon::start(serve, kept.path("serve.log"));
    let host = kept.run_in("other", "whoami --host").ok();
    let run = format!("run --on {address} --trust-simulated {host} shout.lua admitted");
    assert_eq!(kept.run(&run).ok(), "admitted");
}

#[test]
fn code_that_would_be_misread_is_run_right_or_refused() {
    let kept = Kept::each().next().unwrap();
    kept.file("old.lua", "#!/usr/bin/env lua\rprint(1)\r");
    assert_eq!(kept.run("run old.lua").ok(), "1");
    kept.file("old.erl", "-module(old).\r% a comment\r-export([main/1]).\rmain(_) -> ok.\r");
    kept.run("run old.erl").fails(1, "old.erl has lone carriage returns");
    for name in ["wide.lua", "wide.erl", "wide.escript"] {
        kept.file(name, &windows_forms("x")[1]);
        kept.run(&format!("run {name}")).fails(1, "is in UTF-16; save it as UTF-8");
    }
    Outcome::of(Command::new("mkfifo").arg(kept.path("piped.lua")), b"").ok();
    kept.run("run piped.lua").fails(1, "piped.lua is not a regular file");
}

#[test]
fn what_cannot_be_seen_in_an_editor_is_named() {
    let kept = Kept::each().next().unwrap();
    kept.file("latin.env", b"A=caf\xe9\n");
    kept.run("run --env-file latin.env shout.lua").fails(1, "save it as UTF-8");
    kept.file("pasted.toml", kept.text("sites.toml").replace("listen =", "listen\u{a0}="));
    kept.run("pack tls --name site --pin pasted.toml --out /dev/null").fails(1, "no-break space");
    kept.file("spaced", "throw-away \n");
    kept.run("key import new locked/owner.pem --passin spaced").fails(1, "spaces");
}
