use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::identity::Kind;
use donjon_protocol::state::StoreKey;
use donjon_store::{Sealed, Store};

use super::{Audit, EventRef};
use crate::testing::{FakeLauncher, identity};

#[test]
fn a_flood_pushes_no_other_callers_entries_out_of_the_audit_log() {
    const JOURNAL_SIZE: u64 = 256 << 10;
    let (launcher, identity) = (FakeLauncher::start(), identity(Kind::Beam));
    let key = StoreKey { salt: Nonce::random(), key: Secret::random() };
    let store = Store::create(&launcher.link, &identity, &key, None).unwrap();
    let audit = Audit::new(JOURNAL_SIZE);
    let note = |caller, target: &str, allowed| {
        audit.note(Some(&store), EventRef { caller, operation: "call", target, allowed }, 1)
    };
    for number in 0..60_000 {
        note("flood", &format!("made-up-{number:040}"), number % 2 == 0);
        if number % 3000 == 2999 {
            note("quiet", &format!("real-{number}"), number % 6000 == 2999);
        }
    }
    audit.close(&store).unwrap();
    let files = std::fs::read_dir(launcher.folder.path()).unwrap();
    assert!(files.map(|it| it.unwrap().metadata().unwrap().len()).sum::<u64>() < 5 * JOURNAL_SIZE);

    let store = Sealed::find(&launcher.link, &identity).unwrap().unwrap().open(key.key).unwrap();
    let (audit, mut batches) = (Audit::new(JOURNAL_SIZE), Vec::new());
    audit.restore(&store).unwrap();
    let keep = |batch| {
        batches.push(batch);
        true
    };
    let span = audit.read(&store, keep).unwrap();
    let end = batches.iter().try_fold(span.follows, |at, it| (it.follows == at).then(|| it.head()));
    assert!(end == Some(span.head) && span.follows.length > 20, "{span:?}");
    let events: Vec<_> = batches.iter().flat_map(|it| &it.entries).map(|it| &it.event).collect();
    let mut quiet: Vec<u32> = (events.iter().filter(|it| it.caller == "quiet"))
        .map(|it| it.target["real-".len()..].parse().unwrap())
        .collect();
    quiet.sort();
    assert_eq!(quiet, (2999..60_000).step_by(3000).collect::<Vec<_>>());
    assert!(!events.iter().any(|it| it.allowed && it.target == "*"), "a use is not named");
}
