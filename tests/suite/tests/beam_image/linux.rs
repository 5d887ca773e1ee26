//! On `process` the BEAM has a small Linux, and what it asks of that gives what it gives outside.

use std::process::Command;

use donjon_tests::Outcome;
use serde_json::json;

use crate::node::{NAME, Node};
use crate::otp::Otp;

on_both_otps!(
    programs_start needs(linux),
    os_mon_works needs(linux),
    the_system_files_are_there needs(linux),
    with_adds_a_program_and_character_sets_convert needs(linux),
    a_logger_writes_to_dev_stdout needs(linux),
    source_finds_the_headers_of_otp_beside_a_rebar3_release needs(linux, releases),
    source_finds_the_headers_of_otp_beside_a_mix_release needs(linux, releases),
    the_programs_of_a_release_get_their_libraries_and_interpreters needs(linux, releases),
);

fn probing(otp: &Otp, options: &[&str]) -> Node {
    let node = Node::start(&otp.folder, options);
    node.add_probe();
    node
}

/// What a shell command prints inside. It holds no double quote.
#[track_caller]
fn shell(node: &Node, command: &str) -> String {
    let command = command.replace('\\', "\\\\");
    let printed = node.eval(&format!(r#"unicode:characters_to_binary(os:cmd("{command}"))"#));
    printed.as_str().unwrap().trim().into()
}

fn programs_start(otp: &Otp) {
    let node = probing(otp, &[]);
    assert_eq!(node.eval(r#"os:cmd("echo a") =:= "a\n""#), true);
    assert_eq!(shell(&node, "echo $USER $LOGNAME $SHELL"), "donjon donjon /bin/sh");
    assert_eq!(shell(&node, "seq 3 | sort -r | awk '{print $1 * 2}' | sed 1q | tr 6 x"), "x");
    let port = r#"Port = open_port({spawn_executable, "/bin/cat"}, [binary]),
        port_command(Port, "there"), receive {Port, {data, Back}} -> Back end"#;
    assert_eq!(node.eval(port), "there");

    for (flag, name) in [("-sname", "x@localhost"), ("-name", "x@localhost.localdomain")] {
        let print = "io:put_chars(atom_to_list(node())), halt()";
        assert_eq!(shell(&node, &format!("/bin/erl {flag} x -noshell -eval '{print}'")), name);
    }
    let script = r"printf '#!/usr/bin/env escript\nmain(_) -> io:put_chars(code:root_dir()).\n'";
    let run = format!("{script} > /tmp/root && chmod +x /tmp/root && PATH=/bin /tmp/root");
    assert_eq!(shell(&node, &run), "/otp");
}

fn os_mon_works(otp: &Otp) {
    let node = probing(otp, &[]);
    assert_eq!(node.eval("element(1, application:ensure_all_started(os_mon))"), "ok");
    let total = "proplists:get_value(total_memory, memsup:get_system_memory_data())";
    assert!(node.eval(total).as_u64().unwrap() > 0);
    assert!(node.eval("cpu_sup:nprocs()").as_u64().unwrap() > 0);
    assert_eq!(node.eval("is_number(cpu_sup:util())"), true);
    assert_eq!(node.eval(r#"lists:keymember("/data", 1, disksup:get_disk_data())"#), true);
}

fn the_system_files_are_there(otp: &Otp) {
    let node = probing(otp, &[]);
    let memory = node.eval(r#"element(2, file:read_file("/proc/meminfo"))"#);
    assert!(memory.as_str().unwrap().starts_with("MemTotal:"), "{memory}");
    let md4 = node.eval("binary:encode_hex(crypto:hash(md4, <<>>))");
    assert_eq!(md4, "31D6CFE0D16AE931B73C59D7E0C089C0");
    assert_eq!(node.eval("element(2, inet:getservbyname(https, tcp))"), 443);
    assert_eq!(node.eval(r#"element(1, net:getaddrinfo("localhost"))"#), "ok");
    assert_eq!(shell(&node, "id -un; hostname"), "donjon\nlocalhost.localdomain");
    assert_eq!(shell(&node, r"printf '\303\251' | LC_ALL=C.UTF-8 wc -m"), "1");

    for folder in ["/data", "/tmp"] {
        let links = format!(
            r#"ok = file:write_file("{folder}/file", "linked"),
            ok = file:make_link("{folder}/file", "{folder}/hard"),
            ok = file:make_symlink("hard", "{folder}/soft"),
            element(2, file:read_file("{folder}/soft"))"#
        );
        assert_eq!(node.eval(&links), "linked");
    }

    let source = "-module(hour).\n-export([main/1]).\nmain(_) ->\n\
        {_, {Hour, _, _}} = erlang:universaltime_to_localtime({{2020, 1, 1}, {0, 0, 0}}),\n\
        io:write(Hour).\n";
    node.machine.file("hour.erl", source);
    assert_eq!(otp.run(&node.machine, &["hour.erl"]).ok(), "0");
    assert_eq!(otp.run(&node.machine, &["--env", "TZ=Asia/Tokyo", "hour.erl"]).ok(), "9");
}

fn with_adds_a_program_and_character_sets_convert(otp: &Otp) {
    let node = probing(otp, &["--with", "iconv"]);
    for (text, set, converted) in [
        (r"\303\251", "ISO-8859-1", "e9"),
        (r"\303\251", "UTF-16BE", "00 e9"),
        (r"\320\266", "KOI8-R", "d6"),
        (r"\343\201\202", "Shift_JIS", "82 a0"),
        // This module needs a library of its own.
        (r"\343\201\202", "EUC-JP", "a4 a2"),
    ] {
        let command = format!("printf '{text}' | iconv -f UTF-8 -t {set} | od -An -tx1");
        assert_eq!(shell(&node, &command), converted, "{set}");
    }
    let has_iconv = || node.eval(r#"os:find_executable("iconv") =/= false"#);
    node.machine.donjon(&["upgrade", NAME, "--memory", "900M"]).ok();
    assert_eq!(has_iconv(), true);
    node.machine.donjon(&["upgrade", NAME, "--with", "none"]).ok();
    assert_eq!(has_iconv(), false);
}

fn a_logger_writes_to_dev_stdout(otp: &Otp) {
    let node = probing(otp, &[]);
    let log = r#"ok = logger:add_handler(out, logger_std_h, #{
            config => #{file => "/dev/stdout"},
            formatter => {logger_formatter, #{template => ["by its path: ", msg, "\n"]}}}),
        logger:notice("written"),
        _ = logger_std_h:filesync(out),
        logger:remove_handler(out)"#;
    node.eval(log);
    node.await_log("by its path: written");

    let source = format!("-module(log).\n-export([main/1]).\nmain(_) -> {log}.\n");
    let printed = otp.run(&node.machine, &[&node.machine.file("log.erl", source)]).ok();
    assert!(printed.contains("by its path: written"), "{printed}");
}

fn source_finds_the_headers_of_otp_beside_a_rebar3_release(otp: &Otp) {
    source_finds_the_headers_of_otp(otp, "shop");
}

fn source_finds_the_headers_of_otp_beside_a_mix_release(otp: &Otp) {
    source_finds_the_headers_of_otp(otp, "ledger");
}

/// No release has eunit, whose header also asks for a parse transform.
const INCLUDER: &str = r#"-module(includer).
-export([main/1, place/0]).
-include_lib("kernel/include/file.hrl").
-include_lib("eunit/include/eunit.hrl").
place() -> #file_info.size.
main(_) -> io:write(place()).
"#;

fn source_finds_the_headers_of_otp(otp: &Otp, project: &str) {
    for variant in ["erts", "bare"] {
        let tarball = otp.release(project, variant);
        let node = Node::start(&tarball, &[]);
        let source = node.machine.file("includer.erl", INCLUDER);
        assert_eq!(node.machine.donjon(&["run", "--runtime", &tarball, &source]).ok(), "2");
        node.deploy(&[&tarball]).ok();
        node.deploy(&[&source]).ok();
        assert_eq!(node.call("includer:place", &[]).json(), 2);

        let lost = "-module(lost).\n-include_lib(\"kernel/include/absent.hrl\").\n";
        node.deploy(&[&node.machine.file("lost.erl", lost)]).fails(1, "can't find include lib");
    }
}

/// Adds a port program that needs libpng, and two scripts, to the release `$1`.
const ENRICH: &str = r#"
mkdir release && tar -xzf "$1" -C release && cd release/lib/shop-*/priv
echo '#include <png.h>
int main(void) { return puts(png_access_version_number() ? "linked" : "") < 0; }' |
    cc -include stdio.h -x c - -lpng -o program
printf '#!/bin/bash\nwords=(a b); echo "${words[1]}"\n' > script
printf '#!/usr/bin/env no-such-interpreter\n' > unused
chmod +x script unused
cd ../../.. && tar -czf ../rich.tar.gz .
"#;

fn the_programs_of_a_release_get_their_libraries_and_interpreters(otp: &Otp) {
    let shop = otp.release("shop", "erts");
    let node = probing(otp, &[]);
    let machine = &node.machine;
    let mut enrich = Command::new("sh");
    Outcome::of(enrich.args(["-ec", ENRICH, "sh", &shop]).current_dir(machine.path("")), b"").ok();

    let refused = node.deploy(&["rich.tar.gz"]).fails(1, "needs libpng16.so.16");
    assert!(refused.stderr.contains(&format!("upgrade {NAME} rich.tar.gz")), "{refused:#?}");
    machine.donjon(&["upgrade", NAME, "--runtime", "rich.tar.gz"]).ok();
    let warning =
        "unused is a script for no-such-interpreter, which is missing; add it with --with";
    node.deploy(&["rich.tar.gz"]).fails(0, warning);
    node.add_probe();
    let outputs = r#"[list_to_binary(os:cmd(filename:join(code:priv_dir(shop), Name)))
        || Name <- ["program", "script"]]"#;
    assert_eq!(node.eval(outputs), json!(["linked\n", "b\n"]));
}
