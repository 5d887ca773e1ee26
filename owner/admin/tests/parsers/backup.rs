use std::io::{Read, Write};

use donjon_admin::backup::{BackupHead, BackupReader, BackupWriter};
use donjon_protocol::backup::{Piece, Summary};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::identity::{Identity, Kind, Platform, Unlock};
use donjon_protocol::state::Mark;
use donjon_session::record::Packed;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::seeded;

const OWNER: Secret = Secret([7; 32]);

/// The bundle and the pieces.
type Contents = (Vec<u8>, Vec<Piece>);

fn head() -> BackupHead {
    let (tree, runtime, limits, measurement, label) = (
        Default::default(),
        String::new(),
        Default::default(),
        Vec::new().into(),
        Vec::new().into(),
    );
    let (kind, platform, unlock) = (Kind::Keys, Platform::Process, Unlock::Platform);
    let owner = OWNER.public_key();
    let identity = Identity {
        kind,
        platform,
        owner,
        name: None,
        tree,
        runtime,
        limits,
        pin: None,
        unlock,
        coordinator: None,
    };
    let (runtime, serial, with, certificates) = Default::default();
    let packed = Packed {
        identity,
        measurement,
        evidence: donjon_protocol::evidence::EvidenceKind::Simulated,
        label,
        runtime,
        serial,
        with,
        certificates,
        mrtd: None,
    };
    let (store, boot) = (Nonce([1; 16]), Nonce([2; 16]));
    let mark = Mark { store, boot, version: 3, records: [].into(), salt: None };
    BackupHead {
        packed,
        summary: Summary { mark, grants: Vec::new(), size: 0, unsealed: None },
        made: 4,
    }
}

fn contents() -> impl Strategy<Value = Contents> {
    let piece = ("[a-z]{1,8}", vec(any::<u8>(), 0..40));
    let piece = piece.prop_map(|(file, bytes)| Piece { file, bytes: bytes.into() });
    (vec(any::<u8>(), 0..100), vec(piece, 0..5))
}

fn written((bundle, pieces): &Contents) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = BackupWriter::begin(&mut bytes, &OWNER, head()).unwrap();
    bundle.chunks(30).for_each(|chunk| writer.bundle().write_all(chunk).unwrap());
    pieces.iter().for_each(|piece| writer.add(piece.clone()).unwrap());
    writer.finish().unwrap();
    bytes
}

fn read(bytes: &[u8]) -> Option<Contents> {
    let ((mut reader, _), mut bundle) = (BackupReader::open(bytes, &OWNER).ok()?, Vec::new());
    reader.bundle().read_to_end(&mut bundle).ok()?;
    let pieces = std::iter::from_fn(|| reader.next_piece().transpose());
    Some((bundle, pieces.collect::<Result<_, _>>().ok()?))
}

fn frames(mut bytes: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let length = 4 + u32::from_be_bytes(*bytes.first_chunk()?) as usize;
        bytes.split_off(..length)
    };
    std::iter::from_fn(next).collect()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_backup_gives_back_what_was_put_in(contents in contents()) {
        prop_assert_eq!(read(&written(&contents)), Some(contents));
    }

    #[test]
    fn no_byte_of_a_backup_can_be_changed_or_cut(contents in contents(), at: Index, bit in 0..8) {
        let mut bytes = written(&contents);
        let at = at.index(bytes.len());
        prop_assert_eq!(read(&bytes[..at]), None);
        bytes[at] ^= 1u8 << bit;
        prop_assert_eq!(read(&bytes), None);
    }

    #[test]
    fn no_frame_of_a_backup_can_be_dropped_repeated_moved_or_replaced(contents in contents(), at: Index) {
        let (bytes, twin) = (written(&contents), written(&contents));
        let (own, foreign) = (frames(&bytes), frames(&twin));
        let at = at.index(own.len());
        let mut changed = [own.clone(), own.clone(), own.clone(), own.clone()];
        changed[0].remove(at);
        changed[1].insert(at, own[at]);
        changed[2].swap(at, (at + 1) % own.len());
        changed[3][at] = foreign[at];
        for frames in changed {
            prop_assert_eq!(read(&frames.concat()), None);
        }
    }
}

/// The file was written once, and is never changed.
#[test]
fn the_first_version_of_a_backup_still_opens() {
    let contents =
        (b"bundle".into(), vec![Piece { file: "root".into(), bytes: vec![1, 2].into() }]);
    let kept = include_bytes!("backup-1");
    assert_eq!(BackupReader::open(&kept[..], &OWNER).unwrap().1.summary, head().summary);
    assert_eq!(read(kept), Some(contents));
}
