//! The nodes and the journal of the data folder's tree. They are apart from `folder`, whose slow
//! inputs would leave them no time.

use std::sync::Arc;

use donjon_tree::{Entries, SealedTree, View};

use crate::folder::{CACHE, Files, journal, read_all};
use crate::input::{Script, tagged};

pub fn check(input: &[u8]) -> Option<()> {
    match input.split_first()? {
        (b'n', node) => check_node(node),
        (_, journal) => check_journal(Script(journal)),
    }
}

/// Each entry is found by its key, and together they are all of the node.
fn check_node(bytes: &[u8]) -> Option<()> {
    let (entries, mut size) = (Entries::parse(bytes)?, 0);
    for index in 0..entries.count() {
        let (key, value) = entries.get(index);
        assert_eq!(entries.find(key), Ok(index));
        size += 4 + key.len() + value.len();
    }
    assert!(size == bytes.len() && entries.bytes() == bytes);
    Some(())
}

/// Any records are refused, or give a tree that can be read and stored.
fn check_journal(mut script: Script) -> Option<()> {
    let records = std::iter::from_fn(|| {
        let length = script.number(2)?;
        script.0.split_off(..length).map(|record| Ok(record.to_vec()))
    });
    let mut tree = SealedTree::new(Arc::<Files>::default(), CACHE);
    tree.replay(records, &mut Default::default()).ok()?;
    let views = Vec::from_iter(tree.snapshots().map(|it| it.view()).chain([View::LIVE]));
    views.into_iter().try_for_each(|view| read_all(&mut tree, view).map(drop)).ok()?;
    tree.checkpoint().record.map(drop)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let framed = |record: &Vec<u8>| [&(record.len() as u16).to_le_bytes(), &record[..]].concat();
    let journal = Vec::from_iter(journal().iter().flat_map(framed));
    vec![tagged(b'n', b"\x01\0\x02\0axy\x02\0\0\0ab"), tagged(b'j', journal)]
}
