//! The images and their Gramine manifests, which the command carries.

use donjon_host::bundle::{IMAGE, LOADER, PROGRAM, Source};
use donjon_protocol::identity::Kind;

#[cfg(not(debug_assertions))]
macro_rules! built {
    ($file:literal) => {
        Source::Carried($file, include_bytes!(concat!(env!("DONJON_IMAGES"), "/", $file)))
    };
}

#[cfg(debug_assertions)]
macro_rules! built {
    ($file:literal) => {{
        let folder = std::env::var("DONJON_IMAGES").unwrap_or(env!("DONJON_IMAGES").into());
        Source::File(std::path::Path::new(&folder).join($file))
    }};
}

/// Donjon's own files in a bundle, by their places in its tree.
pub fn parts(kind: Kind, is_split: bool) -> Vec<(&'static str, Source)> {
    let mut parts = vec![(if kind == Kind::Beam { IMAGE } else { PROGRAM }, image(kind))];
    if is_split {
        parts.push(("core", built!("donjon-image-core")));
    }
    if is_split && kind == Kind::Beam {
        parts.push(("lib/libdonjon_start.so", built!("libdonjon_image_start.so")));
        parts.push(("etc/ld.so.preload", Source::Bytes(b"/lib/libdonjon_start.so\n".into())));
    }
    parts
}

/// For beam a library that the emulator loads, and for the others a program.
fn image(kind: Kind) -> Source {
    match kind {
        Kind::Beam => built!("libdonjon_image_beam.so"),
        Kind::Lua => built!("donjon-image-lua"),
        Kind::Native => built!("donjon-image-native"),
        Kind::Keys => built!("donjon-image-keys"),
        Kind::Tls => built!("donjon-image-tls"),
    }
}

pub fn manifest(kind: Kind) -> Source {
    let template: &[u8] = match kind {
        Kind::Beam => include_bytes!("../../owner/src/platforms/sgx/manifests/beam.template"),
        Kind::Lua => include_bytes!("../../owner/src/platforms/sgx/manifests/lua.template"),
        Kind::Native => include_bytes!("../../owner/src/platforms/sgx/manifests/native.template"),
        Kind::Keys => include_bytes!("../../owner/src/platforms/sgx/manifests/keys.template"),
        Kind::Tls => include_bytes!("../../owner/src/platforms/sgx/manifests/tls.template"),
    };
    Source::Bytes(template.into())
}

/// The libraries in the bundle: the image's, and the parts of the C library that code expects.
pub fn libraries(kind: Kind) -> impl Iterator<Item = &'static str> {
    let names: &[&str] = match kind {
        Kind::Lua | Kind::Native => &donjon_elf_deps::USUAL,
        Kind::Beam | Kind::Keys | Kind::Tls => &["libc.so.6", "libgcc_s.so.1", LOADER],
    };
    names.iter().copied()
}
