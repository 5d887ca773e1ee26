//! Under Gramine the image does the work of a release's start script.

use std::fs;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, release};

use crate::gramine::notices;

/// The tarballs of a project for the oldest and the newest OTP, or none without Gramine.
fn tarballs(project: &str) -> [String; 2] {
    ["debian", "newest"].map(|otp| release(&format!("{project}-{otp}-bare")))
}

/// Flags that print an expression once the release has booted, and end the run.
fn print(expression: &str) -> String {
    format!("-eval 'io:format(\"<~w>~n\", [{expression}]), halt()'\n")
}

#[track_caller]
fn assert_printed(outcome: &Outcome, expected: &str) {
    let expected = format!("<{expected}>");
    assert!(outcome.status == 0 && outcome.stdout.contains(&expected), "{outcome:#?}");
}

/// Makes `changed.tar.gz` from a release, which `change` finds in the folder `release`.
fn repack(machine: &Machine, tarball: &str, change: impl FnOnce()) {
    let tar = |arguments: &[&str]| {
        Outcome::of(Command::new("tar").args(arguments).current_dir(machine.path("release")), b"")
    };
    fs::create_dir(machine.path("release")).unwrap();
    tar(&["xf", tarball]).ok();
    change();
    tar(&["czf", "../changed.tar.gz", "."]).ok();
}

const POOL_SIZE: &str = "{node(), application:get_env(shop, pool_size, none)}";

#[needs(sgx, releases, newest_otp)]
#[test]
fn a_rebar3_release_reads_the_files_at_its_top_and_names_its_hooks() {
    for tarball in tarballs("shop") {
        let machine = Machine::default();
        repack(&machine, &tarball, || {
            machine.file("release/sys.config", "[{shop, [{pool_size, 7}]}].");
            machine.file("release/vm.args", "-sname top\n-args_file releases/more.args\n");
            machine.file("release/releases/more.args", print(POOL_SIZE));
            let script = fs::read_to_string(machine.path("release/bin/shop")).unwrap();
            let hook = "\nPRE_START_HOOKS=\"hooks/migrate\"";
            machine.file("release/bin/shop", script.replace("\nPRE_START_HOOKS=\"\"", hook));
        });
        let outcome = machine.line("run changed.tar.gz");
        assert_printed(&outcome, "{top@localhost,7}");
        let hook = "the pre_start hook hooks/migrate is ignored on sgx: there is no shell";
        assert_eq!(notices(&outcome), [hook]);
    }
}

#[needs(sgx, releases, newest_otp)]
#[test]
fn a_rebar3_release_reads_the_files_that_its_variables_name() {
    for tarball in tarballs("shop") {
        let machine = Machine::default();
        machine.file("own.config.src", "[{shop, [{pool_size, ${POOL:-{1,2,3}}}]}].");
        machine.file("own.args", format!("-sname own\n{}", print(POOL_SIZE)));
        let run = "run --file own.config.src --file own.args --env VMARGS_PATH=own.args \
                   --env RELX_CONFIG_PATH=/data/own.config";
        assert_printed(&machine.line(&format!("{run} {tarball}")), "{own@localhost,{1,2,3}}");
        let set = machine.line(&format!("{run} --env POOL={{4,5}} {tarball} foreground"));
        assert_printed(&set, "{own@localhost,{4,5}}");

        let missing = machine.line(&format!("run --env RELX_CONFIG_PATH=lost.config {tarball}"));
        missing.fails(1, "RELX_CONFIG_PATH names lost.config");
        machine.line(&format!("run {tarball} eval 1.")).fails(1, "command `eval` cannot run");
    }
}

#[needs(sgx, releases, newest_otp)]
#[test]
fn a_mix_release_reads_the_files_that_its_variables_name() {
    for tarball in tarballs("ledger") {
        let machine = Machine::default();
        machine.file("own.config", "[{kernel, [{mark, 7}]}].");
        let what = "{application:get_env(kernel, mark), erlang:get_cookie(), \
                    lists:keymember(ledger, 1, application:which_applications())}";
        machine.file("own.args", print(what));
        let outcome = machine.line(&format!(
            "run --file own.config --file own.args --env RELEASE_VM_ARGS=own.args \
             --env RELEASE_SYS_CONFIG=own --env RELEASE_BOOT_SCRIPT=start_clean \
             --env RELEASE_COOKIE=crumb {tarball}"
        ));
        assert_printed(&outcome, "{{ok,7},crumb,false}");
    }
}

#[needs(sgx, releases, newest_otp)]
#[test]
fn eval_runs_with_the_configuration_and_without_the_application() {
    for tarball in tarballs("ledger") {
        let machine = Machine::default();
        let code = r#"IO.write("<#{Application.get_env(:ledger, :greeting)}>")"#;
        let outcome =
            machine.donjon(&["run", "--env", "LEDGER_GREETING=hi", &tarball, "eval", code]);
        assert_eq!(outcome.ok(), "<hi>");
        machine.donjon(&["run", &tarball, "eval", "raise ~s(no way)"]).fails(1, "no way");
        machine.donjon(&["run", &tarball, "rpc", "1"]).fails(1, "command `rpc` cannot run");
    }
}

#[needs(sgx)]
#[test]
fn a_release_with_os_mon_boots() {
    let machine = Machine::default();
    let relx = "{relx, [{release, {watch, \"1\"}, [os_mon]}, {mode, minimal}]}.";
    machine.file("rebar.config", relx);
    Outcome::of(Command::new("rebar3").arg("tar").current_dir(machine.path("")), b"").ok();
    let flags = format!("ERL_FLAGS={}", print("is_pid(whereis(os_mon_sup))"));
    let outcome =
        machine.donjon(&["run", "--env", &flags, "_build/default/rel/watch/watch-1.tar.gz"]);
    assert_printed(&outcome, "true");
    assert!(matches!(notices(&outcome)[..], [it] if it.starts_with("os_mon ")), "{outcome:#?}");
}
