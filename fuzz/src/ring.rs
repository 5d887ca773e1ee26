//! The ring, against a peer that writes what it likes into the shared memory.

use std::collections::VecDeque;
use std::fs::File;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Instant;

use donjon_channel::{Channel, Offer, Ring};

use crate::input::Script;

const CAPACITY: usize = 128 << 10;
/// Each count and flag has a cache line. One line comes first, and each queue begins with its own.
const LINE: u64 = 128;
const MOST_STEPS: usize = 64;

/// Longer than a queue, and with a period that does not divide it.
static BYTES: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..2 * CAPACITY).map(|index| (index % 251) as u8).collect());

/// Bytes arrive whole and in order until the memory is overwritten. After that no count leads
/// outside it, and nothing waits for ever.
pub fn check(input: &[u8]) -> Option<()> {
    let ((ours, theirs), offer) = (UnixStream::pair().unwrap(), Offer::new().unwrap());
    let memory = File::from(offer.file().try_clone_to_owned().unwrap());
    let lane = (memory.metadata().unwrap().len() - LINE) / 2;
    let end = |socket: UnixStream, ring| Channel::new(TcpStream::from(OwnedFd::from(socket)), ring);
    let ends =
        [end(ours, Some(Ring::accept(offer.file()).unwrap())), end(theirs, offer.accepted())];

    let (mut script, mut is_intact) = (Script(input), true);
    let mut on_their_way = [VecDeque::new(), VecDeque::new()];
    for _ in 0..MOST_STEPS {
        let Some(step) = script.byte() else { break };
        let (side, number) = (script.number(1)?, script.number(4)?);
        let (from, length) = (side % 2, number % BYTES.len());
        match step {
            b's' => {
                let sent = ends[from].try_send(&BYTES[..length]);
                assert!(!is_intact || sent == length.min(CAPACITY - on_their_way[from].len()));
                on_their_way[from].extend(&BYTES[..sent]);
            }
            b'r' => {
                let mut buffer = vec![0; length];
                let count = ends[1 - from].receive(&mut buffer, Some(Instant::now())).unwrap_or(0);
                assert!(count <= CAPACITY);
                if is_intact {
                    assert_eq!(count, length.min(on_their_way[from].len()));
                    assert!(on_their_way[from].make_contiguous().starts_with(&buffer[..count]));
                    on_their_way[from].drain(..count);
                }
            }
            b'w' => {
                let offset = from as u64 * lane + side as u64 / 2 % 8 * LINE;
                memory.write_all_at(&(number as u32).to_le_bytes(), offset).unwrap();
                is_intact = false;
            }
            _ => return None,
        }
    }
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let exchange =
        b"s\0\0\x80\x01\0r\0\0\0\x01\0s\0\0\0\x03\0r\0\0\0\x03\0s\x01\x09\0\0\0r\x01\x20\0\0\0";
    let overwritten = b"w\x02\0\0\x02\0r\x01\0\0\x03\0w\x09\xff\xff\xff\xffs\0\0\0\x03\0";
    vec![exchange.into(), [&exchange[..], overwritten].concat()]
}
