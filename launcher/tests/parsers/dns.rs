use donjon_launcher::dns::Query;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::seeded;

fn question(labels: &[String], record_type: u16) -> Vec<u8> {
    let name = labels.iter().flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
    name.chain([0]).chain(record_type.to_be_bytes()).chain([0, 1]).collect()
}

fn request(id: u16, question: &[u8]) -> Vec<u8> {
    [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0], question].concat()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_question_of_any_type_is_repeated_in_its_reply(
        id: u16,
        labels in vec("[a-zA-Z0-9_-]{1,63}", 0..4),
        record_type: u16,
        trailing: Vec<u8>,
    ) {
        let question = question(&labels, record_type);
        let query = Query::parse(&[request(id, &question), trailing].concat()).unwrap();
        prop_assert_eq!(query.name(), labels.join("."));
        let refused = [&id.to_be_bytes()[..], &[0x81, 0x85, 0, 1, 0, 0, 0, 0, 0, 0], &question];
        prop_assert_eq!(query.refuse(), refused.concat());
    }

    #[test]
    fn a_damaged_request_is_dropped_or_answered_as_it_stands(
        labels in vec("[a-z]{1,5}", 1..4),
        changes in vec(any::<(prop::sample::Index, u8)>(), 1..4),
        cut in 0..3usize,
    ) {
        let mut bytes = request(7, &question(&labels, 33));
        for (place, byte) in changes {
            *place.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(bytes.len() - cut);
        if let Some(query) = Query::parse(&bytes) {
            prop_assert!(bytes[12..].starts_with(&query.refuse()[12..]));
        }
    }
}
