//! The two hashes that firmware and processors measure with.

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384};

pub type Sha384 = [u8; 48];

/// The hash of the parts, one after another.
pub fn sha384(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Sha384 {
    hash(&SHA384, parts)
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    hash(&SHA256, [bytes])
}

fn hash<const N: usize>(
    algorithm: &'static Algorithm,
    parts: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> [u8; N] {
    let mut context = Context::new(algorithm);
    parts.into_iter().for_each(|part| context.update(part.as_ref()));
    finish(context)
}

pub fn finish<const N: usize>(context: Context) -> [u8; N] {
    context.finish().as_ref().try_into().expect("the length is the algorithm's")
}
