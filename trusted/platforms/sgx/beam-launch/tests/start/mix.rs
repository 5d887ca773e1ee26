use std::fs;

use crate::folder::{Folder, assert_notices, assert_refused, has};

#[test]
fn variables_choose_the_flags_the_configuration_and_the_boot_script() {
    let folder = Folder::mix();
    let (flags, config) = (folder.write("own.args", "-own"), folder.write("own.config", ""));
    let variables = [
        ("RELEASE_VM_ARGS", &*flags),
        ("RELEASE_SYS_CONFIG", &folder.path("own")),
        ("RELEASE_BOOT_SCRIPT", "start_clean"),
    ];
    let launch = folder.start(&variables, &[]).unwrap();
    assert!(has(&launch, &["-own"]));
    assert!(has(&launch, &["-boot", &folder.path("releases/1/start_clean"), "-config", &config]));

    for name in ["VM_ARGS", "SYS_CONFIG", "BOOT_SCRIPT", "VSN", "DISTRIBUTION"] {
        let variable = format!("RELEASE_{name}");
        assert_refused(folder.start(&[(&variable, "lost")], &[]), &variable);
    }
}

#[test]
fn a_configuration_that_will_be_rewritten_is_copied() {
    let folder = Folder::mix();
    folder.write("own.config", "%% RUNTIME_CONFIG=true");
    let launch = folder.start(&[("RELEASE_SYS_CONFIG", &folder.path("own"))], &[]).unwrap();
    let copy = format!("{}.config", launch.variables["RELEASE_SYS_CONFIG"]);
    assert!(copy != folder.path("own.config") && has(&launch, &["-config", &copy]));
    assert_eq!(fs::read_to_string(copy).unwrap(), "%% RUNTIME_CONFIG=true");
}

#[test]
fn eval_boots_clean_and_without_a_name() {
    let folder = Folder::mix();
    let launch = folder.start(&[], &["eval", "A.b", "x"]).unwrap();
    assert!(has(&launch, &["-boot", &folder.path("releases/1/start_clean")]));
    assert!(!has(&launch, &["-sname"]) && !has(&launch, &["-mode"]));
    assert!(launch.line.ends_with(&["-extra", "--eval", "A.b", "--", "x"].map(String::from)));
    assert_eq!(launch.variables["RELEASE_COMMAND"], "eval");

    assert_refused(folder.start(&[], &["eval"]), "needs an expression");
    assert_refused(folder.start(&[], &["remote"]), "command `remote` cannot run on sgx");
}

#[test]
fn env_sh_is_named_if_it_has_commands() {
    let folder = Folder::mix();
    folder.write("releases/1/env.sh", "#!/bin/sh\n\n  # export A=1\n");
    assert_notices(&folder.start(&[], &[]).unwrap(), &[]);
    folder.write("releases/1/env.sh", "export A=1\n");
    assert_notices(&folder.start(&[], &[]).unwrap(), &["env.sh is ignored"]);
}
