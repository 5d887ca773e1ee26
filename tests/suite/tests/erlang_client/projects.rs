//! New projects add this repository by its git URL, and run the counter example both ways.

use std::fs;
use std::process::Command;

use donjon_tests::{Daemon, built, checkout};

use crate::rig::{COOKIE, LOCAL, NODE, Rig, run};

/// With the counter, its node, and a repository of the checkout as it is. Gives that one's URL.
fn counter() -> (Rig, Daemon, String) {
    let mut rig = Rig::new();
    rig.start_native("counter", &checkout().join("examples/counter/counter.c"));
    let node = rig.start_node("counter", &[]);
    let git = |words: &str| {
        let mut git = rig.program("git");
        git.env("GIT_DIR", rig.machine.path("donjon.git")).env("GIT_WORK_TREE", checkout());
        run(git
            .args(["-c", "user.name=Test", "-c", "user.email=test@example.test"])
            .args(words.split(' ')))
    };
    for words in ["init -b main", "add --all", "commit -m All", "config --unset core.worktree"] {
        git(words);
    }
    let url = format!("file://{}", rig.machine.path("donjon.git"));
    (rig, node, url)
}

fn in_project(rig: &Rig, program: &str) -> Command {
    let mut command = rig.program(program);
    command.current_dir(rig.machine.path("shop")).env("DONJON_NIF", built("libdonjon_nif.so"));
    command
}

fn edit(rig: &Rig, file: &str, old: &str, new: &str) {
    let text = fs::read_to_string(rig.machine.path(file)).unwrap();
    assert!(text.contains(old), "{text}");
    rig.machine.file(file, text.replacen(old, new, 1));
}

fn copy_example(rig: &Rig, file: &str) {
    let example = checkout().join("examples/counter").join(file);
    fs::copy(example, rig.machine.path(&format!("shop/{file}"))).unwrap();
}

#[test]
fn a_new_rebar3_project_counts_both_ways() {
    let (rig, _node, url) = counter();
    run(rig.program("rebar3").args(["new", "lib", "shop"]));
    let dependency = format!(r#"{{deps, [{{donjon, {{git, "{url}", {{branch, "main"}}}}}}]}}"#);
    edit(&rig, "shop/rebar.config", "{deps, []}", &dependency);
    copy_example(&rig, "src/counter.erl");
    run(in_project(&rig, "rebar3").arg("compile"));

    let count = format!("io:write([counter:by_nif(), counter:by_node({NODE})]), halt().");
    let mut erl = in_project(&rig, "erl");
    erl.env("ERL_LIBS", "_build/default/lib").args(LOCAL);
    erl.args(["-noshell", "-sname", "shop@localhost", "-setcookie", COOKIE, "-eval", &count]);
    assert_eq!(run(&mut erl), "[1,2]");
}

#[test]
fn a_new_mix_project_counts_both_ways() {
    let (rig, _node, url) = counter();
    run(rig.program("mix").args(["new", "shop"]));
    edit(&rig, "shop/mix.exs", "# {:dep_from_git", &format!("{{:donjon, git: \"{url}\"}} #"));
    copy_example(&rig, "lib/counter.ex");
    run(in_project(&rig, "mix").arg("deps.get"));

    let count = format!("IO.inspect({{Counter.by_nif(), Counter.by_node(:{NODE})}})");
    let mut elixir = in_project(&rig, "elixir");
    elixir.args(["--sname", "shop@localhost", "--cookie", COOKIE, "--erl", &LOCAL.join(" ")]);
    let printed = run(elixir.args(["-S", "mix", "run", "-e", &count]));
    assert!(printed.ends_with("{1, 2}"), "{printed}");
}
