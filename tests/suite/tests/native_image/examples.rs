//! The examples, by the commands in their READMEs.

use std::fs;

use donjon_tests::{Outcome, checkout};

use crate::Rig;

/// Gives how the last command ended.
fn follow_readme(rig: &Rig, example: &str) -> Outcome {
    // The pkg-config file finds the library by its own place in a checkout.
    rig.shell(
        "mkdir -p client/c target/release
         ln -s $TOP/include $TOP/examples .
         ln -s $LIBDONJON target/release
         cp $TOP/client/c/donjon.pc client/c",
    )
    .ok();
    let readme = fs::read_to_string(checkout().join(example).join("README.md")).unwrap();
    let script = readme.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let commands = script.lines().map(|line| line.split(" #").next().unwrap());
    let outcomes = commands.filter(|line| !line.is_empty()).map(|line| {
        line.strip_prefix("donjon ").map_or_else(|| rig.shell(line), |words| rig.line(words))
    });
    outcomes
        .inspect(|outcome| assert_eq!(outcome.status, 0, "{outcome:#?}"))
        .reduce(|_, it| it)
        .unwrap()
}

#[test]
fn the_edges_of_a_square_are_found_from_cxx() {
    let rig = Rig::default();
    rig.shell("cc $CODE/square.c -lpng -o square; ./square photo.png").ok();
    follow_readme(&rig, "examples/edges");
    let columns = rig.shell("./square edges.png 32").ok();
    assert!(matches!(columns.split_once(' '), Some(("15" | "16", "47" | "48"))), "{columns}");
    assert_eq!(rig.shell("./square edges.png 4").ok(), "");
    rig.shell("head -c 60 photo.png > cut.png; ./edges edges cut.png out.png")
        .fails(1, "the PNG is unusable");
}

#[test]
fn the_file_loop_gets_its_files_back() {
    let rig = Rig::default();
    assert_eq!(follow_readme(&rig, "examples/files").ok(), "409600");
    assert_eq!(rig.line("call files cycle 1048576 3 false").ok(), "3145728");
    rig.line("call files cycle 0 1").fails(1, "cycle takes a size");
}
