//! `donjon.move`.

use crate::{lua, run, start, with_fixtures};

#[test]
fn a_running_program_moves_its_globals_in_and_is_told_what_stays() {
    let machine = with_fixtures();
    start(&machine, "probe", &["probe.lua"]);
    assert_eq!(run(&machine, "lua5.4", &["moving.lua"]).ok(), "all moved");

    let chunk = r#"function typed() end donjon.move(donjon.wrap("probe", { deploy = false }))"#;
    lua(&machine, "lua5.4", chunk).fails(1, "source is not in a file");
    lua(&machine, "luajit", chunk).fails(1, "move needs Lua 5.4");
}
