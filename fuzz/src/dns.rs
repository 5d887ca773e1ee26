//! The questions that a workload sends to its name server. None is looked up here.

use donjon_launcher::dns::Query;

/// A reply has the id and the question of its request, and is not taken for a request itself.
pub fn check(input: &[u8]) -> Option<()> {
    let reply = Query::parse(input)?.refuse();
    assert_eq!(reply[..2], input[..2]);
    assert!(input[12..].starts_with(&reply[12..]));
    assert!(Query::parse(&reply).is_none());
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        b"ab\x01\0\0\x01\0\0\0\0\0\0\x02db\x04test\0\0\x01\0\x01".into(),
        b"ab\x01\0\0\x01\0\0\0\0\0\x01\0\xff\0\0\x01\0\0\x29\x10\0\0\0\0\0\0\0".into(),
    ]
}
