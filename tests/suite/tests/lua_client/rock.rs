//! The rockspec, as luarocks installs it.

use donjon_tests::{Outcome, built, checkout};

use crate::{INTERPRETERS, program, run, start, with_fixtures};

#[test]
fn the_rock_installs_for_both_interpreters() {
    let machine = with_fixtures();
    start(&machine, "probe", &["probe.lua"]);
    // A checkout in which the library under test is the release build.
    std::fs::create_dir(machine.path("target")).unwrap();
    std::os::unix::fs::symlink(built(""), machine.path("target/release")).unwrap();
    std::os::unix::fs::symlink(checkout().join("client"), machine.path("client")).unwrap();

    for (interpreter, version) in INTERPRETERS.into_iter().zip(["5.4", "5.1"]) {
        let mut luarocks = program(&machine, "luarocks");
        luarocks.env_remove("LUA_PATH").env_remove("LUA_CPATH").env("HOME", machine.path(""));
        luarocks.args(["--lua-version", version, "--tree", "rocks", "make"]);
        Outcome::of(luarocks.arg("client/lua/donjon-dev-1.rockspec"), b"").ok();
        let chunk = format!(
            r#"package.path = "rocks/share/lua/{version}/?.lua"
            package.cpath = "rocks/lib/lua/{version}/?.so"
            print(require("donjon").wrap("probe").echo(1, "two"))"#
        );
        assert_eq!(run(&machine, interpreter, &["-e", &chunk]).ok(), "1\ttwo");
    }
}
