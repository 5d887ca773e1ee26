//! The demo checks its own results, so it need only pass.

use std::process::Command;

use donjon_tests::{Machine, Outcome, checkout, executable, free_port};

#[test]
fn the_watchlist_survives_the_loss_of_one_of_three_enclaves() {
    let machine = Machine::default();
    std::os::unix::fs::symlink(executable(), machine.path("donjon")).unwrap();
    // What the harness adds to any `start`: the platform's flags, and an environment.
    let start = machine.command(&["start"]);
    let mut demo = Command::new(checkout().join("examples/watchlist/demo-cluster"));
    demo.args(start.get_args().skip(1))
        .envs(start.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("PATH", format!("{}:{}", machine.path(""), std::env::var("PATH").unwrap()))
        .env("WATCHLIST_PORTS", [(); 3].map(|()| free_port().to_string()).join(" "));
    let shown = Outcome::of(&mut demo, b"").ok();
    assert!(shown.contains("no match was lost, and none came twice"), "{shown}");
}
