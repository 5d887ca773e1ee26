use std::fs;

use crate::folder::{Folder, assert_notices, assert_refused, has};

#[test]
fn a_variable_wins_over_the_top_folder_and_that_over_the_versions() {
    let folder = Folder::relx();
    let chosen = |variables: &[(&str, &str)], flag: &str, config: &str| {
        let launch = folder.start(variables, &[]).unwrap();
        assert!(has(&launch, &[flag, "-config", &folder.path(config)]), "{launch:?}");
    };
    folder.write("releases/1/vm.args", "-version_flag");
    chosen(&[("VMARGS_PATH", "")], "-version_flag", "releases/1/sys.config");

    folder.write("vm.args", "-top_flag");
    folder.write("sys.config", "");
    chosen(&[], "-top_flag", "sys.config");

    let flags = folder.write("etc/own.args", "-own_flag");
    folder.write("etc/own.config", "");
    let variables = [("VMARGS_PATH", &*flags), ("RELX_CONFIG_PATH", "etc/own.config")];
    chosen(&variables, "-own_flag", "etc/own.config");

    for variable in ["VMARGS_PATH", "RELX_CONFIG_PATH"] {
        assert_refused(folder.start(&[(variable, "lost")], &[]), &format!("{variable} names lost"));
    }
}

#[test]
fn a_template_from_elsewhere_is_filled_in_within_the_release() {
    let (folder, elsewhere) = (Folder::relx(), Folder::relx());
    elsewhere.write("own.config.src", "${SECRET}");
    let path = elsewhere.path("own.config");
    let launch = folder.start(&[("RELX_CONFIG_PATH", &path), ("SECRET", "s")], &[]).unwrap();
    let made = folder.path("releases/1/sys.config");
    assert!(has(&launch, &["-config", &made]));
    assert_eq!(fs::read_to_string(made).unwrap(), "s");
    assert!(!fs::exists(path).unwrap());
}

#[test]
fn hooks_and_a_distribution_port_are_named() {
    let folder = Folder::relx();
    folder.write("bin/app", "PRE_START_HOOKS=\"a b|1\"\nPOST_STOP_HOOKS=\"\"\n  X_HOOKS=\"\"\n");
    let launch = folder.start(&[("ERL_DIST_PORT", "9000")], &[]).unwrap();
    assert_notices(&launch, &["the pre_start hook a ", "the pre_start hook b|1 ", "ERL_DIST_PORT"]);
}

#[test]
fn the_only_command_is_foreground() {
    let folder = Folder::relx();
    let launch = folder.start(&[], &["foreground", "x"]).unwrap();
    assert!(launch.line.ends_with(&["-extra", "foreground", "x"].map(String::from)));
    assert_refused(folder.start(&[], &["eval", "1."]), "command `eval` cannot run on sgx");
}
