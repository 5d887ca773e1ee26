//! The demo checks its own results, so it need only pass.

use donjon_tests::{Machine, Outcome, free_port};

#[test]
fn the_watchlist_survives_the_loss_of_one_of_three_enclaves() {
    let machine = Machine::default();
    let mut demo = machine.demo("examples/watchlist/demo-cluster");
    demo.env("WATCHLIST_PORTS", [(); 3].map(|()| free_port().to_string()).join(" "));
    let shown = Outcome::of(&mut demo, b"").ok();
    assert!(shown.contains("no match was lost, and none came twice"), "{shown}");
}
