//! Counts the rounds of key derivation that a key file asks for, before any is run.

use x509_parser::asn1_rs::{Any, FromBer, Tag};

/// The arcs of PKCS#5's schemes and of PKCS#12's, as they are encoded.
const SCHEMES: [&[u8]; 2] =
    [b"\x2a\x86\x48\x86\xf7\x0d\x01\x05", b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x01"];
/// Real files nest about fifteen deep.
const MAX_DEPTH: u32 = 32;

/// ssh-key would reject a file with very many rounds as malformed, and not say why.
pub fn of_openssh(file: &[u8]) -> Option<u32> {
    fn string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(u32::from_be_bytes(*length) as usize)
    }
    let (_cipher, rest) = string(file.strip_prefix(b"openssh-key-v1\0")?)?;
    let (options, _) = string(string(rest)?.1)?;
    options.last_chunk().map(|rounds| u32::from_be_bytes(*rounds))
}

/// The total number of rounds in a PKCS#8 or PKCS#12 file.
pub fn count(ber: &[u8]) -> u64 {
    within(ber, 0)
}

fn within(contents: &[u8], depth: u32) -> u64 {
    if depth > MAX_DEPTH {
        return 0;
    }
    let first: Vec<_> = items(contents).take(3).collect();
    let own = match &first[..] {
        [scheme, parameters]
            if scheme.tag() == Tag::Oid && SCHEMES.iter().any(|it| scheme.data.starts_with(it)) =>
        {
            after_salt(items(parameters.data))
        }
        // The MAC of PKCS#12.
        [digest, _, _] if digest.tag() == Tag::Sequence => after_salt(items(contents).skip(1)),
        _ => 0,
    };
    let inner = items(contents).map(|item| match (item.tag(), item.header.is_constructed()) {
        (Tag::OctetString, true) => {
            let joined: Vec<u8> = items(item.data).flat_map(|piece| piece.data).copied().collect();
            within(&joined, depth + 1)
        }
        (Tag::OctetString, _) | (_, true) => within(item.data, depth + 1),
        _ => 0,
    });
    inner.fold(own, u64::saturating_add)
}

fn after_salt<'a>(mut fields: impl Iterator<Item = Any<'a>>) -> u64 {
    match (fields.next(), fields.next()) {
        (Some(salt), Some(rounds))
            if (salt.tag(), rounds.tag()) == (Tag::OctetString, Tag::Integer) =>
        {
            let add = |sum: u64, byte: &u8| sum.saturating_mul(256).saturating_add((*byte).into());
            rounds.data.iter().fold(0, add)
        }
        _ => 0,
    }
}

fn items(mut bytes: &[u8]) -> impl Iterator<Item = Any<'_>> {
    std::iter::from_fn(move || {
        let item;
        (bytes, item) = Any::from_ber(bytes).ok()?;
        Some(item)
    })
}
