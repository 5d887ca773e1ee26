//! The journal of the data folder, with any changes in it.

use std::convert::Infallible;

use donjon_protocol::encoding::{decode, encode};
use donjon_tree::{Change, Edit, Kind, Place, ROOT, Time, Tree};

const CAPACITY: u64 = 1 << 20;
const NOW: Time = Time(0, 0);

/// A refused edit changes nothing, the counts stay true, and a rewritten journal gives the same
/// tree. Unlike a boot, it goes on after a change that is refused.
pub fn check(input: &[u8]) -> Option<()> {
    let (mut tree, mut all_done) = (Tree::new(NOW), true);
    for change in decode::<Vec<Change>>(input).ok()? {
        assert!(encode(&change).len() <= change.size());
        let replayed = tree.replay(change, NOW, &mut |tree, time, edit| {
            let (before, most) = (snapshot(tree), tree.used().saturating_add(tree.cost(&edit)?));
            if most > CAPACITY {
                return Ok(());
            }
            tree.apply(time, &edit).inspect_err(|_| assert_eq!(snapshot(tree), before))?;
            assert!(tree.used() <= most);
            Ok(())
        });
        all_done &= replayed.is_ok();
    }

    let mut copy = Tree::new(NOW);
    for change in decode::<Vec<Change>>(&snapshot(&tree)).unwrap() {
        copy.replay(change, NOW, &mut |tree, time, edit| tree.apply(time, &edit)).unwrap();
    }
    assert_eq!((copy.used(), snapshot(&copy)), (tree.used(), snapshot(&tree)));
    for (number, node) in tree.nodes() {
        let twin = copy.node(number).unwrap();
        assert!(twin.names == node.names && twin.contents() == node.contents());
        let counts = |it: &donjon_tree::Directory| (it.parent, it.subdirectories);
        assert_eq!(twin.directory().map(counts), node.directory().map(counts));
    }
    all_done.then_some(())
}

fn snapshot(tree: &Tree) -> Vec<u8> {
    let mut changes = Vec::new();
    let Ok(()) = tree.describe(|change| {
        changes.push(change);
        Ok::<_, Infallible>(())
    });
    encode(&changes)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let bytes = || b"bytes".to_vec().into();
    let by_path = [
        Change::Directory("/data/a/b".into()),
        Change::Write("/data/a/f".into(), 4094, bytes()),
        Change::Resize("/data/a/f".into(), 4097),
        Change::Mode("/data/a".into(), 0o700),
        Change::Rename("/data/a/b".into(), "/data/c".into()),
        Change::Directory("/data/d/e".into()),
        Change::Remove("/data/d".into()),
    ];
    // So far `a` is 2, `c` is 3 and `f` is 4.
    let edits = [
        Edit::Create(9, Kind::Symlink(bytes()), 0o777),
        Edit::Link(9, Place::new(3, b"s")),
        Edit::Link(4, Place::new(ROOT, b"g")),
        Edit::Create(10, Kind::Fifo, 0o600),
        Edit::Discard(10),
        Edit::Write(4, 1 << 62, bytes()),
        Edit::Allocate(4, 8000, 20_000),
        Edit::Punch(4, 1, 4095),
        Edit::Resize(4, 10_000),
        Edit::Exchange(Place::new(2, b"f"), Place::new(ROOT, b"c")),
        Edit::Rename(Place::new(3, b"s"), Place::new(ROOT, b"c")),
        Edit::Unlink(Place::new(2, b"f")),
        Edit::Attributes { node: 4, mode: Some(0), accessed: Some(Time(-1, 1)), modified: None },
    ];
    let edits = edits.into_iter().map(|edit| Change::Edit(Time(1, 2), edit));
    vec![encode(&Vec::from_iter(by_path.into_iter().chain(edits)))]
}
