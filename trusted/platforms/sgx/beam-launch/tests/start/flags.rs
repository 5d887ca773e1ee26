use donjon_sgx_beam_launch::{EmulatorCommand, inetrc};

use crate::folder::{Folder, assert_notices, assert_refused, has};

fn with_flags(flags: &str) -> EmulatorCommand {
    Folder::relx().start(&[("ERL_FLAGS", flags)], &[]).unwrap()
}

#[test]
fn a_flag_that_cannot_work_is_left_out_with_its_values_and_named_once() {
    for flag in [
        "-heart",
        "-detached",
        "-proto_dist inet_tls",
        "-erl_epmd_port 4370",
        "-epmd_module own",
        "-ssl_dist_optfile tls.conf",
        "-start_epmd true",
        "-emu_type debug",
        "+sbt db",
        "+sbtdb",
        "+stbt ts",
        "+IOs true",
    ] {
        let launch = with_flags(&format!("-before {flag} {flag} -after"));
        assert!(has(&launch, &["-before", "-after"]), "{flag}");
        assert!(has(&launch, &["none", "-IOs", "false", "--"]), "{flag}");
        assert_notices(&launch, &[&format!("{} is ignored", flag.split(' ').next().unwrap())]);
    }
}

#[test]
fn a_flag_that_asks_for_what_it_gets_is_not_named() {
    assert_notices(&with_flags("-start_epmd false -dist_listen false +sbt u +sbwt none"), &[]);
}

#[test]
fn a_file_of_flags_is_read_where_it_stands() {
    let folder = Folder::relx();
    folder.write("releases/1/vm.args", "-a -args_file etc/more -d");
    folder.write("etc/more", &format!("-b -args_file {}", folder.write("last", "-c # -x")));
    assert!(has(&folder.start(&[], &[]).unwrap(), &["-a", "-b", "-c", "-d"]));

    folder.write("last", "-args_file etc/more");
    assert_refused(folder.start(&[], &[]), "includes itself");
    folder.write("last", "-args_file lost");
    assert_refused(folder.start(&[], &[]), "-args_file lost: No such file");
}

#[test]
fn os_mon_starts_no_program_whatever_the_flags_say() {
    let launch = with_flags("-os_mon start_memsup true memory_check_interval 2");
    assert!(has(&launch, &["-os_mon", "memory_check_interval", "2"]));
    assert!(has(&launch, &["-os_mon", "start_memsup", "false"]));

    let folder = Folder::mix();
    folder.write("releases/1/app.rel", r#"{release, {"app", "1"}, [{os_mon, "2.8"}]}."#);
    assert_notices(&folder.start(&[], &[]).unwrap(), &["os_mon runs without"]);
}

#[test]
fn an_inetrc_is_taken_from_the_flag_before_the_variable() {
    let folder = Folder::relx();
    let variable = ("ERL_INETRC", &*folder.write("first", "% native"));
    let launch = folder.start(&[variable], &[]).unwrap();
    assert_eq!(launch.inetrc, "% native");
    assert_notices(&launch, &[]);

    let second = folder.write("second", "{lookup, [native]}.");
    let flags = format!("-kernel a 1 inetrc '\"{second}\"' b 2");
    let launch = folder.start(&[variable, ("ERL_FLAGS", &flags)], &[]).unwrap();
    assert_eq!(launch.inetrc, "{lookup, [native]}.");
    assert_notices(&launch, &["`native` in the inetrc"]);
    let ours = format!("\"{}\"", inetrc::PATH);
    assert!(has(&launch, &["-kernel", "a", "1", "b", "2", "-kernel", "inetrc", &ours]));
}

#[test]
fn an_inetrc_that_is_not_read_is_named() {
    let folder = Folder::relx();
    folder.write("releases/1/sys.config", r#"[{kernel, [{inetrc, "own"}]}]."#);
    let launch = folder.start(&[("ERL_INETRC", "lost")], &[]).unwrap();
    assert_notices(&launch, &["`inetrc` in sys.config", "cannot read the inetrc lost"]);
}

#[test]
fn a_workload_chooses_any_lookup_but_the_native_one() {
    let last_lookup =
        |own| inetrc::text(Some(53), own).rsplit("{lookup, ").next().map(String::from);
    assert!(last_lookup("{lookup, [dns]}.").unwrap().starts_with("[dns]"));
    assert!(last_lookup("{lookup, [native]}. % end").unwrap().starts_with("[file, dns]"));
}
