//! A kill at each step of a restore leaves the old enclave or the new one, whole.

use std::collections::BTreeSet;
use std::path::Path;

use donjon_tests::Process;

use crate::rig::{Host, Owner, names_in};

/// Whether a restore has reached a step, given the owner's folder, the host's, and its earlier markers.
type IsReached = fn(&Path, &Path, &BTreeSet<String>) -> bool;

const STEPS: [IsReached; 5] = [
    |owners, _, _| owners.join("unfinished").exists(),
    |_, hosts, _| hosts.join("incoming/root").exists(),
    |_, hosts, before| !markers(hosts).is_subset(before),
    |owners, _, _| owners.join("restoring").exists(),
    // A core has been given the key, and has written a root of its own.
    |_, hosts, before| !markers(hosts).is_subset(before) && hosts.join("sealed/draft.tmp").exists(),
];

fn markers(folder: &Path) -> BTreeSet<String> {
    names_in(folder.join("sealed")).into_iter().filter(|it| it.starts_with("restored.")).collect()
}

/// The old enclave has other limits than the backup, so a mix of the two would show.
fn interrupt_each_step(owner: &Owner, hosts: &Path, mut kill: impl FnMut(Process)) {
    owner.line(r#"call app notes.fill "large" "a" 8"#).ok();
    owner.back_up();
    let (mut outcomes, mut is_old) = (BTreeSet::new(), false);
    for is_reached in STEPS {
        if !is_old {
            owner.line("upgrade app --memory 600M").ok();
            owner.write("old");
        }
        let before = markers(hosts);
        let mut restore = owner.spawn("restore app app.backup --force");
        while !is_reached(&owner.folder(), hosts, &before)
            && restore.0.try_wait().unwrap().is_none()
        {
            std::thread::yield_now();
        }
        kill(restore);

        owner.line("start lua --name app").ok();
        let memory = owner.session_with("app").attested().identity.limits.memory >> 20;
        let outcome = (owner.note(), memory);
        is_old = outcome == ("old".into(), 600);
        assert!(is_old || outcome == ("saved".into(), 1024), "{outcome:?}");
        assert_eq!(owner.line(r#"call app notes.is_filled "large" "a" 8"#).json(), true);
        assert!(!hosts.join("incoming").exists() && !owner.folder().join("unfinished").exists());
        outcomes.insert(outcome);
    }
    assert!(outcomes.contains(&("saved".into(), 1024)), "past the exchange there is no way back");
}

#[test]
fn the_command_is_killed() {
    let owner = Owner::default().with_notes("");
    interrupt_each_step(&owner, &owner.folder(), drop);
}

#[test]
fn the_server_is_killed_with_its_enclaves() {
    let owner = Owner::default();
    let mut server = Host::serving(&owner, "");
    let owner = owner.with_notes(&server.on());
    let folder = server.folder_of(&owner);
    interrupt_each_step(&owner, &folder, |mut restore| {
        server.daemon = None;
        restore.0.wait().unwrap();
        server.start();
    });
}
