//! What the host, a caller and the library itself cannot do.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use donjon_protocol::crypto::Nonce;

use crate::{Rig, assert_fails};

#[test]
fn neither_a_library_nor_what_it_needs_or_stores_is_in_a_host_file() {
    let (rig, marker) = (Rig::default(), format!("Zq{}", Nonce::random()));
    rig.shell(&format!(
        r#"touch -d '1 minute ago' stamp
        echo 'const char *inner = "{marker}";' | cc $MODULE -x c - -o libinner.so
        echo '#include <stdio.h>
            extern const char *inner;
            int main(void) {{ fprintf(stderr, "{marker}%s%c", inner, 10); getchar(); return 0; }}' |
            cc $MODULE -x c - $CODE/probe.c -L. -linner -o secret.so"#
    ))
    .ok();
    rig.line("start native --name app").ok();
    rig.line("deploy app secret.so").ok();
    for function in ["put", "save", "say"] {
        rig.line(&format!(r#"call app {function} "{marker}" "{marker}""#)).ok();
    }
    let mut run = rig.command(&["run", "secret.so"]);
    let mut run = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(run.stderr.take().unwrap()).lines();
    assert!(said.any(|line| line.unwrap() == marker.repeat(2)));

    let search = format!(
        "find \"$PWD\" /tmp /var/tmp /dev/shm -xdev -type f -newer stamp -print0 |
         xargs -0 grep -lF {marker} | sort -u"
    );
    let owners = [rig.path("libinner.so"), rig.path("secret.so")].join("\n");
    assert_eq!(rig.shell(&search).ok(), owners);
    assert!(run.wait().unwrap().success());
    rig.line("stop app").ok();
    assert_eq!(rig.shell(&search).ok(), owners);
}

#[test]
fn only_declared_functions_can_be_called() {
    let rig = Rig::probing();
    let mut client = rig.client();
    assert!(rig.shell("nm -D probe.so").ok().contains("T undeclared"));
    for name in [
        "system",
        "abort",
        "undeclared",
        "donjon_function_add",
        "one_at_a_time",
        "add\0",
        "ADD",
        "",
    ] {
        assert_fails(client.call(name, [1.into(), 2.into()]), "is declared with DONJON_FUNCTION");
    }
    assert_eq!(client.call("add", [1.into(), 2.into()]).unwrap(), 3.into());
}

#[test]
fn the_sandbox_keeps_a_library_from_the_host() {
    let rig = Rig::default();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let targets = format!("{} {} {port}", rig.file("private", "x"), rig.path("planted"));
    rig.shell("cc $MODULE $CODE/reach.c -o reach.so; cc $CODE/reach.c -o reach").ok();

    assert_eq!(rig.line(&format!("run reach.so {targets}")).ok(), "done");
    let allowed =
        format!("run --allow-connect {} reach.so {targets}", donjon_tests::with_loopback(port));
    assert_eq!(rig.line(&allowed).ok(), "connect done");
    assert!(!std::fs::exists(rig.path("planted")).unwrap());
    assert_eq!(rig.shell(&format!("./reach {targets}")).ok(), "read write spawn connect done");
}

#[test]
fn a_pin_and_a_receipt_cover_the_library_and_what_it_needs() {
    let rig = Rig::default();
    rig.shell(
        "for version in 1 2; do
             mkdir $version
             echo \"int version = $version;\" | cc $MODULE -x c - -o $version/libinner.so
         done
         cc $MODULE $CODE/probe.c -Wl,--no-as-needed -L1 -linner -o 1/probe.so
         cp 1/probe.so 2",
    )
    .ok();
    rig.line("start native --name app --pin 1/probe.so --expose add").ok();
    assert_eq!(rig.line("call --receipt receipt app add 2 3").ok(), "5");
    rig.line("call app echo 1").fails(3, "not among the pinned functions");
    rig.line("deploy app 2/probe.so").fails(3, "pinned");

    let verify = |code: &str, result: &str| {
        rig.file("result", result);
        let claim = "--function add --arg 2 --arg 3 --output result --json";
        rig.line(&format!("verify receipt --code {code} {claim}"))
    };
    assert_eq!(verify("1/probe.so", "5").json()["pinned"], true);
    verify("1/probe.so", "6").fails(3, "other output");
    verify("2/probe.so", "5").fails(3, "other code");

    let (_, receipt) = rig.client().call_with_receipt("add", [2.into(), 3.into()]).unwrap();
    rig.file("receipt", receipt.to_json());
    verify("1/probe.so", "5").ok();
}
