use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{
    Bytes, DecodeError, Deframer, FRAME_HEADER, Stored, encode, frame, frame_in_pieces, read_frame,
};
use donjon_protocol::identity::Identity;
use donjon_protocol::value::Value;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::{bytes, damage, identity, seeded, text, value};

const LIMIT: usize = 1 << 20;

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn messages_come_whole_however_the_stream_is_cut(
        sent in vec(value(bytes()), 0..6),
        cuts in vec((1..60usize, 0..3usize), 1..8),
    ) {
        let stream: Vec<u8> = sent.iter().flat_map(frame).collect();
        let (mut deframer, mut received) = (Deframer::new(LIMIT), Vec::<Value>::new());
        let (mut rest, mut cuts) = (&stream[..], cuts.iter().cycle());
        while !rest.is_empty() {
            let (length, pops) = cuts.next().unwrap();
            deframer.push(rest.split_off(..rest.len().min(*length)).unwrap());
            for _ in 0..*pops {
                received.extend(deframer.pop()?);
            }
        }
        while let Some(message) = deframer.pop()? {
            received.push(message);
        }
        prop_assert_eq!(received, sent);
    }

    #[test]
    fn a_header_over_the_limit_is_refused_alone(size in 1..=u32::MAX) {
        let pop = |limit| {
            let mut deframer = Deframer::new(limit as usize);
            deframer.push(&size.to_be_bytes());
            deframer.pop::<Value>()
        };
        prop_assert_eq!(pop(size)?, None);
        prop_assert!(matches!(pop(size - 1), Err(DecodeError::TooLarge { .. })), "{size}");
    }

    #[test]
    fn reading_a_frame_leaves_what_follows(value in value(bytes()), following in bytes()) {
        let framed = frame(&value);
        let (size, stream) = (framed.len() - FRAME_HEADER, [framed, following.clone()].concat());
        prop_assert!(read_frame::<Value>(&stream[..], size - 1).is_err());
        let mut rest = &stream[..];
        prop_assert_eq!(read_frame::<Value>(&mut rest, size)?, value);
        prop_assert_eq!(rest, following);
    }

    #[test]
    fn a_later_version_is_named_whatever_it_holds(
        later in Identity::VERSION + 1..,
        body in value(bytes()),
    ) {
        let error = Identity::from_stored(&encode(&(Identity::FORMAT, later, body))).unwrap_err();
        let is_newer = matches!(error, DecodeError::Newer { version, .. } if version == later);
        prop_assert!(is_newer, "{error}");
    }

    #[test]
    fn another_format_is_not_read(format in text()) {
        let identity = identity(Digest::default());
        let stored_as = |format| Identity::from_stored(&encode(&(format, 1, &identity)));
        prop_assert_eq!(&stored_as(Identity::FORMAT)?, &identity);
        prop_assert!(matches!(stored_as(&format), Err(DecodeError::OtherFormat(_))));
    }

    #[test]
    fn a_damaged_identity_that_reads_is_stored_as_it_was_read(damage in damage()) {
        let stored = identity(Digest::default()).to_stored();
        if let Ok(read) = Identity::from_stored(&damage.to(&stored)) {
            prop_assert_eq!(Identity::from_hex(&read.to_hex())?, read);
        }
    }
}

/// The deframer gives its memory back after a large message.
#[test]
fn what_follows_a_large_message_is_kept() {
    let sent = [vec![1], vec![2; 5 << 20], vec![3]].map(Bytes::from);
    let mut deframer = Deframer::new(8 << 20);
    deframer.push(&sent.each_ref().map(frame).concat());
    assert!(std::iter::from_fn(|| deframer.pop::<Bytes>().unwrap()).eq(sent));
}

#[test]
fn the_pieces_of_a_frame_are_the_frame_and_stop_at_an_error() {
    let edges = [16_370..16_385, 32_750..32_770, 65_520..65_540];
    for size in [0, 100, 200_000].into_iter().chain(edges.into_iter().flatten()) {
        let bytes = Value::Bytes((0..size).map(|it| it as u8).collect());
        let message = Value::List(vec![bytes.clone(), 1.into(), bytes]);
        let mut joined = Vec::new();
        frame_in_pieces(&message, |piece| std::io::Write::write_all(&mut joined, piece)).unwrap();
        assert!(joined == frame(&message), "at {size}");

        let mut tries = 0;
        let failing = |_: &[u8]| {
            tries += 1;
            Err(tries)
        };
        assert_eq!((frame_in_pieces(&message, failing), tries), (Err(1), 1));
    }
}
