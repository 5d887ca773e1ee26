//! A profile of another process's heap: how many blocks of each size `malloc` has handed out.
//!
//! Resident memory also holds what was freed, and so hides a slow leak. No profiler can be loaded
//! into an enclave, so this walks glibc's heaps from outside. Blocks that have a mapping of their
//! own are not in them, and a few freed blocks still count while a thread caches them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Each heap of a thread's arena starts at a multiple of this.
const ARENA_ALIGNMENT: u64 = 64 << 20;
const SIZE_OF_MALLOC_STATE: u64 = 2200;
const PAGE: usize = 4096;

/// The number of blocks of each size.
#[derive(Clone, Default)]
pub struct HeapProfile(BTreeMap<u64, u64>);

impl HeapProfile {
    /// `None` if the process has gone, or has changed a heap while that was read.
    pub fn of(pid: u32) -> Option<Self> {
        let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
        let read = |range: Range<u64>| {
            let mut bytes = vec![0; range.end.checked_sub(range.start)? as usize];
            memory.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
        };
        let (mut profile, mut main) = (Self::default(), None::<Range<u64>>);
        for line in fs::read_to_string(format!("/proc/{pid}/maps")).ok()?.lines() {
            let fields = Vec::from_iter(line.split([' ', '-']).take(3));
            let [start, end] = [0, 1].map(|at| u64::from_str_radix(fields[at], 16).unwrap());
            if line.ends_with("[heap]") {
                main = Some(main.map_or(start, |it| it.start)..end);
            } else if start % ARENA_ALIGNMENT == 0 && fields[2] == "rw" {
                // The header names the arena, which follows it, and gives the heap's size.
                let header = read(start..start + 24)?;
                let (arena, size) = (word(&header, 0)?, word(&header, 16)?);
                if (start + 32..=start + 48).contains(&arena) {
                    let first = (arena + SIZE_OF_MALLOC_STATE).next_multiple_of(16);
                    profile.add(&read(first..start + size.min(ARENA_ALIGNMENT))?)?;
                }
            }
        }
        profile.add(&read(main?)?)?;
        Some(profile)
    }

    /// A block's header has its size, and says whether the block before it is in use. The last
    /// block is the free rest.
    fn add(&mut self, heap: &[u8]) -> Option<()> {
        let mut place = 0;
        loop {
            let size = Some(word(heap, place + 8)? & !7).filter(|it| *it >= 32 && it % 16 == 0)?;
            place = place.checked_add(size as usize)?;
            let rest = heap.len().checked_sub(place)?;
            match word(heap, place + 8) {
                None => return Some(()),
                Some(0) if rest < PAGE => return Some(()),
                Some(next) => *self.0.entry(size).or_default() += next & 1,
            }
        }
    }

    pub fn kilobytes(&self) -> u64 {
        self.0.iter().map(|(size, count)| size * count).sum::<u64>() / 1024
    }

    /// The three sizes that have gained the most blocks.
    pub fn gains_since(&self, earlier: &Self) -> String {
        let gain = |(size, count): (&u64, &u64)| {
            (count.saturating_sub(earlier.0.get(size).copied().unwrap_or(0)), *size)
        };
        let mut gains = Vec::from_iter(self.0.iter().map(gain).filter(|it| it.0 > 0));
        gains.sort_unstable();
        let most = gains.iter().rev().take(3).map(|(count, size)| format!("+{count} of {size} B"));
        Vec::from_iter(most).join(", ")
    }
}

fn word(bytes: &[u8], place: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(place..)?.first_chunk()?))
}

#[donjon_test_needs::needs(root)]
#[test]
fn a_profile_counts_the_blocks_that_a_thread_keeps_and_not_those_that_it_frees() {
    use std::io::{Read, Write};

    let machine = donjon_tests::Machine::default();
    let source = machine.file(
        "keeper.c",
        "#include <pthread.h>\n#include <stdlib.h>\n#include <unistd.h>
        void *work(void *_) {
            for (char byte; read(0, &byte, 1) == 1; write(1, &byte, 1)) {
                void *blocks[200];
                for (int i = 0; i < 200; i++) blocks[i] = malloc(2008);
                for (int i = 0; i < 200; i += 2) free(blocks[i]);
            }
            return 0;
        }
        int main(void) { pthread_t it; pthread_create(&it, 0, work, 0); return pthread_join(it, 0); }",
    );
    let (mut cc, program) = (std::process::Command::new("cc"), machine.path("keeper"));
    donjon_tests::Outcome::of(cc.args(["-pthread", "-o", &program, &source]), b"").ok();
    let mut keeper = donjon_tests::Process::piped(&mut std::process::Command::new(program));
    let [first, second] = [(); 2].map(|()| {
        keeper.0.stdin.as_mut().unwrap().write_all(b"!").unwrap();
        keeper.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        HeapProfile::of(keeper.pid()).unwrap()
    });
    assert_eq!(second.gains_since(&first), "+100 of 2016 B");
}
