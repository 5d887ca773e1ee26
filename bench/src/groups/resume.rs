//! Bringing a stopped release back. Both sides have the tables of an earlier boot.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Inside, Node};
use crate::rig::Rig;
use crate::samples::seconds;

pub const GROUP: Group = Group {
    name: "resume",
    title: "Resuming a release",
    about: "The release's own script starts it on both sides. Only inside does it also start epmd.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("until a release has booted");
    let tarball = rig.unpack_shop();
    rig.start("shop", &["--runtime", &tarball]);
    rig.machine.donjon(&["deploy", "shop", &tarball]).ok();
    rig.machine.donjon(&["stop", "shop"]).ok();
    boot_outside(rig);
    let times = compare(
        rig.plan(9, 1),
        &[()],
        &Side::one_shot(|_, ()| resume(rig)),
        &Side::one_shot(|_, ()| boot_outside(rig)),
    );
    rig.record(
        "`donjon start`, and a call",
        "its own script",
        &times[0],
        Unit::Seconds,
        Target::Ratio(1.3),
    );
}

fn resume(rig: &Rig) -> f64 {
    let time = seconds(|| {
        rig.start("shop", &[]);
        assert_eq!(Inside::open(rig, "shop").call("shop:nif_add", &[1, 2]), 3);
    });
    rig.machine.donjon(&["stop", "shop"]).ok();
    time
}

fn boot_outside(rig: &Rig) -> f64 {
    let mut script = rig.program(&rig.machine.path("shop/bin/shop"));
    script.arg("foreground").stdin(Stdio::null()).stdout(Stdio::piped());
    // So that it leaves no epmd behind.
    script.env("ERL_ZFLAGS", "-start_epmd false -dist_listen false");
    script.env("SHOP_EXIT", "0").env("HOME", rig.machine.path(""));

    let start = std::time::Instant::now();
    let mut child = script.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    let booted = lines.any(|line| line.starts_with("shop: booted"));
    let time = start.elapsed().as_secs_f64();
    assert!(child.wait().unwrap().success() && booted, "the release did not boot outside");
    time
}
