//! What a hostile enclave may ask its launcher to do to the sealed folder.

use std::fs;

use donjon_host::launcher::{Quota, SealedFolder};
use donjon_protocol::control::{Ask, Reply};

use crate::input::Script;
use crate::scratch_folder;
use crate::store::host::{Files, write_at};

const QUOTA: u64 = 16 << 10;

/// The folder holds what was acknowledged, within its quota, and nothing beside it is touched.
pub fn check(input: &[u8]) -> Option<()> {
    let (parent, quota) = (scratch_folder(), Quota::new(QUOTA, 0));
    let (folder, neighbour) = (parent.path().join("sealed"), parent.path().join("other"));
    fs::write(&neighbour, "untouched").unwrap();
    let mut sealed_folder = SealedFolder::open(&folder, quota.clone()).unwrap();
    let (mut script, mut expected, mut all_done) = (Script(input), Files::new(), true);
    loop {
        // Serving a request consumes it, so it is decoded twice.
        let again = next_ask(&mut Script(script.0));
        let Some((ask, again)) = next_ask(&mut script).zip(again) else { break };
        match sealed_folder.serve(ask) {
            Ok(reply) => follow(&mut expected, again, reply),
            Err(_) => all_done = false,
        }
    }

    let (mut found, mut used) = (Files::new(), 0);
    for entry in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
        let bytes = fs::read(entry.path()).unwrap();
        used += bytes.len() as u64;
        found.insert(entry.file_name().into_string().unwrap(), trimmed(&bytes).into());
    }
    expected.values_mut().for_each(|bytes| bytes.truncate(trimmed(bytes).len()));
    assert!(found.remove("draft.tmp").is_none_or(|spare| spare.is_empty()));
    assert_eq!(found, expected);
    assert!(used <= quota.used() && quota.used() <= QUOTA + Quota::OVERDRAFT);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 2);
    assert_eq!(fs::read(neighbour).unwrap(), b"untouched");
    all_done.then_some(())
}

fn next_ask(script: &mut Script) -> Option<Ask> {
    let (step, file) = (script.byte()?, String::from_utf8_lossy(script.bytes()?).into_owned());
    let mut number = |width| script.number(width).map(|number| number as u64);
    // A capital letter is followed by a number of full width.
    let offset = number(if step.is_ascii_uppercase() { 8 } else { 2 })?;
    let (length, bytes) = (number(1)?, script.bytes()?.to_vec().into());
    Some(match step.to_ascii_lowercase() {
        b'l' => Ask::List,
        b'r' => Ask::Read { file, offset, length: (length as u32).rotate_right(4) },
        b'w' => Ask::Write { file, offset, bytes, sync: length % 2 == 1 },
        b't' => Ask::Truncate { file, length: offset },
        b'p' => Ask::Replace { file, bytes },
        b'd' => Ask::Remove { file },
        _ => Ask::SealingKey,
    })
}

fn follow(files: &mut Files, ask: Ask, reply: Reply) {
    match (ask, reply) {
        (Ask::Write { file, .. } | Ask::Truncate { file, .. }, _) if file == "root" => {
            panic!("the root was changed in place")
        }
        (Ask::List, Reply::Names(names)) => assert!(names.iter().eq(files.keys())),
        (Ask::Read { file, offset, length }, Reply::Bytes(bytes)) => {
            let rest = files[&file].get(offset as usize..).unwrap_or_default();
            assert_eq!(trimmed(&bytes), trimmed(&rest[..rest.len().min(length as usize)]));
        }
        (Ask::Write { file, offset, bytes, .. }, Reply::Done) => {
            write_at(files.get_mut(&file).unwrap(), offset as usize, &bytes);
        }
        (Ask::Truncate { file, length }, Reply::Done) => {
            files.entry(file).or_default().resize(length as usize, 0);
        }
        (Ask::Replace { file, bytes }, Reply::Done) => _ = files.insert(file, bytes.into()),
        (Ask::Remove { file }, Reply::Done) => _ = files.remove(&file).unwrap(),
        other => panic!("{other:?}"),
    }
}

/// The launcher writes zeros ahead.
fn trimmed(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let steps: [&[u8]; 6] = [
        b"t\x05j-001\0\0\0\0",
        b"w\x05j-001\x10\0\x01\x03abc",
        b"R\x05j-001\x0f\0\0\0\0\0\0\0\x80\0",
        b"p\x04root\0\0\0\x02xy",
        b"l\0\0\0\0\0",
        b"d\x04root\0\0\0\0",
    ];
    vec![steps.concat()]
}
