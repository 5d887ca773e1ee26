//! The demo checks its own results, so it need only pass.

use donjon_tests::{Machine, Outcome, free_port};

#[test]
fn the_watchlist_demo_passes() {
    let machine = Machine::default();
    let mut demo = machine.demo("examples/watchlist/demo");
    demo.env("WATCHLIST_PORT", free_port().to_string());
    let shown = Outcome::of(&mut demo, b"").ok();
    assert!(shown.contains("the listed number: not found"), "{shown}");
}
