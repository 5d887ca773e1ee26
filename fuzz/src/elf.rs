//! What a shared library or a runtime asks of the loader, and a script of the kernel.

use std::io::Cursor;

use donjon_elf_deps::{Dynamic, Interpreter};

use crate::accepted;

const STRINGS: &[u8] = b"\0libc.so.6\0$ORIGIN:/opt\0GLIBC_2.34\0";

/// Only a file for x86-64 is read, and no name is made up.
pub fn check(input: &[u8]) -> Option<()> {
    if let Some(Interpreter { path, name }) = Interpreter::of(input) {
        assert!(input.starts_with(b"#!") && !path.is_empty());
        assert!(!name.contains(['/', '\0']) && !matches!(&*name, "" | "." | ".."), "{name:?}");
        return Some(());
    }
    let dynamic = accepted(Dynamic::read(Cursor::new(input), "the file"))?;
    assert!(input.starts_with(b"\x7fELF\x02"));
    for name in &dynamic.needed {
        assert!(dynamic.strings().any(|string| string.ends_with(name.as_bytes())), "{name:?}");
    }
    dynamic.needed.first().map(drop)
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![library(1), library(9), b"#! /usr/bin/env -S A=b bash -e\necho\n".into()]
}

/// A library with nothing but needs: `count` libraries, and the same `count` versions of each.
pub fn library(count: u64) -> Vec<u8> {
    const START: u64 = 64 + 56 + 4 * 64;
    let header = fields(&[2, 2, 4, 8, 8, 8, 4], &[3, 62, 1, 0, 64, 64 + 56, 0]);
    let table_sizes = fields(&[2; 6], &[64, 56, 1, 64, 4, 0]);
    let segment = fields(&[4, 4, 8, 8, 8, 8, 8, 8], &[1, 4, 0, 0, 0, START, START, 8]);
    let section = |kind, offset, size| {
        fields(
            &[4, 4, 8, 8, 8, 8, 4, 4, 8, 8],
            &[0, kind, 0, 0, START + offset, size, 3, count, 8, 16],
        )
    };
    let (needed, run_path, flags) = ([1, 1], [29, 11], [0x6fff_fffb, 1]);
    let need = |index| fields(&[2, 2, 4, 4, 4], &[1, count, 1, 16 * (count - index), 16]);
    let parts = [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".into(),
        header,
        table_sizes,
        segment,
        vec![0; 64],
        section(6, 0, 64),
        section(0x6fff_fffe, 64, 32 * count),
        section(3, 64 + 32 * count, STRINGS.len() as u64),
        fields(&[8; 8], [needed, run_path, flags, [0, 0]].as_flattened()),
        (0..count).flat_map(need).collect(),
        fields(&[4, 2, 2, 4, 4], &[0, 0, 2, 24, 16]).repeat(count as usize),
        STRINGS.into(),
    ];
    parts.concat()
}

fn fields(widths: &[usize], numbers: &[u64]) -> Vec<u8> {
    let both = widths.iter().zip(numbers);
    both.flat_map(|(width, number)| number.to_le_bytes().into_iter().take(*width)).collect()
}
