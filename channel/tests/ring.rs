//! The ring between two threads, and against a peer that writes what it likes.

use std::fs::File;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use donjon_channel::{Channel, Offer, Ring};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{MemfdFlags, memfd_create};

/// The caller's end, the enclave's, and their memory.
fn pair() -> (Channel, Channel, File) {
    let socket = |it: UnixStream| TcpStream::from(OwnedFd::from(it));
    let ((ours, theirs), offer) = (UnixStream::pair().unwrap(), Offer::new().unwrap());
    let memory = offer.file().try_clone_to_owned().unwrap().into();
    let enclave = Channel::new(socket(theirs), Some(Ring::accept(offer.file()).unwrap()));
    (Channel::new(socket(ours), Some(offer.accepted().unwrap())), enclave, memory)
}

fn read_to_end(channel: &Channel, step: usize) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), vec![0; step]);
    while let length @ 1.. = channel.receive(&mut buffer, None).unwrap() {
        all.extend(&buffer[..length]);
    }
    all
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn bytes_arrive_whole_and_in_order(sizes in vec(1..300_000usize, 1..8), step in 100..200_000usize) {
        let (caller, enclave, _) = pair();
        let all: Vec<u8> = (0..sizes.iter().sum::<usize>()).map(|n| (n % 251) as u8).collect();
        let received = std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut rest = &all[..];
                sizes.iter().for_each(|size| caller.send(rest.split_off(..*size).unwrap()).unwrap());
                caller.close();
            });
            read_to_end(&enclave, step)
        });
        prop_assert!(received == all);
    }

    #[test]
    fn no_counts_lead_outside_the_memory(words in vec(prop_oneof![any::<u32>(), 0..200_000u32], 12)) {
        let (_caller, enclave, memory) = pair();
        let queue = (memory.metadata().unwrap().len() - 128) / 2;
        for (place, word) in (0u64..).zip(&words) {
            memory.write_all_at(&word.to_le_bytes(), 128 + place / 6 * queue + place % 6 * 128).unwrap();
        }
        let received = enclave.receive(&mut vec![0; 1 << 20], Some(Instant::now()));
        match words[0] {
            0 => prop_assert_eq!(received.unwrap_err().kind(), ErrorKind::TimedOut),
            count @ ..=131_072 => prop_assert_eq!(received.unwrap(), count as usize),
            _ => prop_assert_eq!(received.unwrap_err().kind(), ErrorKind::InvalidData),
        }
        prop_assert!(enclave.try_send(&vec![1; 1 << 20]) <= 2 * 131_072);
    }
}

#[test]
fn no_wake_is_lost_in_a_long_exchange() {
    let (caller, enclave, _) = pair();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut byte = [0];
            while enclave.receive(&mut byte, None).unwrap() == 1 {
                enclave.send(&byte).unwrap();
            }
        });
        for round in 0..50_000 {
            let mut byte = [0];
            caller.send(&[round as u8]).unwrap();
            assert_eq!((caller.receive(&mut byte, None).unwrap(), byte), (1, [round as u8]));
        }
        caller.close();
    });
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let offer = Offer::new().unwrap();
    let size = rustix::fs::fstat(offer.file()).unwrap().st_size as u64;
    let unsealed = File::from(memfd_create("ring", MemfdFlags::ALLOW_SEALING).unwrap());
    unsealed.set_len(size).unwrap();
    assert!(Ring::accept(unsealed.as_fd()).is_err());
    assert!(rustix::fs::ftruncate(offer.file(), 0).is_err());
    assert!(Ring::accept(offer.file()).is_ok());
}

#[test]
fn a_writer_that_waits_for_room_notices_that_the_peer_has_gone() {
    let (caller, enclave, _) = pair();
    enclave.send(b"last words").unwrap();
    drop(enclave);
    assert_eq!(caller.send(&vec![0; 1 << 20]).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(read_to_end(&caller, 100), b"last words");
}

#[test]
fn a_full_ring_does_not_keep_a_closed_channel_open() {
    let (caller, enclave, _) = pair();
    caller.send(b"more").unwrap();
    enclave.close();
    assert_eq!(enclave.receive(&mut [0; 8], None).unwrap(), 0);
}

#[test]
fn a_peer_that_was_hung_up_on_is_sent_nothing_more() {
    let (caller, enclave, _) = pair();
    enclave.send(b"revoked").unwrap();
    enclave.close();
    assert_eq!(enclave.try_send(b"a line of the log"), 0);
    assert_eq!(enclave.send(b"a result").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(read_to_end(&caller, 100), b"revoked");
}
