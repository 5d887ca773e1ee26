//! Makes a bundle into a boot image. The owner does that to measure it, and the host to launch it.
//!
//! The two may run different versions of Donjon. So all that a version may want to change is in the
//! bundle, and this only lays it out, in the way that `vm/layout` names.
//!
//! | in the bundle | in the image |
//! |---|---|
//! | `vm/stub`, `vm/kernel`, `vm/command-line` | the EFI program and its sections |
//! | `vm/root/PATH` | `/PATH`: init, its libraries and the kernel's modules |
//! | any other `PATH` outside `vm/` | its entry in the [index](donjon_protocol::bundle_disk) of the bundle's disk |
//! | the label's identity | `/identity` |

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use donjon_local_files::At;
use donjon_protocol::bundle_disk::{BundleIndex, INDEX_FILE};
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::encode;
use donjon_protocol::identity::Identity;
use donjon_protocol::text::Size;
use donjon_vm_boot::{BootDisk, BootImage, Initrd};

use crate::bundle::Tree;
use crate::{Error, Result};

pub const OWN_FOLDER: &str = "vm/";
pub const STUB: &str = "vm/stub";
pub const KERNEL: &str = "vm/kernel";
pub const COMMAND_LINE: &str = "vm/command-line";
pub const FIRMWARE: &str = "vm/firmware";
pub const LAYOUT: &str = "vm/layout";
/// A change to the layout changes every measurement. It takes a new number, and the old layout stays.
pub const LAYOUT_VERSION: &str = "1";
pub const GUEST_ROOT: &str = "vm/root/";
/// The image is built in memory, on hosts too.
const MAX_FILES_SIZE: u64 = 1 << 30;

pub struct BootFiles {
    pub image: BootImage,
    pub bundle_disk: Vec<u8>,
}

pub fn boot_files(identity: &Identity, tree: &Tree) -> Result<BootFiles> {
    let unusable = |why: &dyn std::fmt::Display| Error::Unusable(why.to_string());
    let files = tree.files()?;
    if tree.size() > MAX_FILES_SIZE {
        return Err(unusable(&format_args!("a VM's bundle may take {}", Size(MAX_FILES_SIZE))));
    } else if ![STUB, KERNEL, COMMAND_LINE, LAYOUT].iter().all(|name| files.contains_key(*name)) {
        return Err(unusable(&"this bundle was not made for the vm platform"));
    }
    let read = |name: &str| fs::read(tree.root().join(name)).at("read", tree.root().join(name));
    if read(LAYOUT)? != LAYOUT_VERSION.as_bytes() {
        return Err(unusable(&"a newer Donjon packed this bundle; install that here too"));
    }

    let mut initrd = Initrd::default();
    initrd.add_null_device().map_err(|it| unusable(&it))?;
    initrd.add_file("identity", identity.to_hex().into()).map_err(|it| unusable(&it))?;
    let (mut listed, mut bundle_disk) = (Vec::new(), vec![0; size_of::<Digest>()]);
    for name in files.keys() {
        if let Some(path) = name.strip_prefix(GUEST_ROOT) {
            initrd.add_program(path, read(name)?).map_err(|it| unusable(&it))?;
        } else if !name.starts_with(OWN_FOLDER) {
            let contents = read(name)?;
            listed.push((name.clone(), contents.len() as u64));
            bundle_disk.extend(contents);
        }
    }
    let (mark, contents) = bundle_disk.split_at_mut(size_of::<Digest>());
    let index = BundleIndex { files: listed, digest: Digest::of(contents) };
    mark.copy_from_slice(&index.digest.0);
    initrd.add_file(INDEX_FILE, encode(&index)).map_err(|it| unusable(&it))?;

    let command_line = String::from_utf8(read(COMMAND_LINE)?).map_err(|it| unusable(&it))?;
    let image = BootImage::new(&read(STUB)?, &read(KERNEL)?, &command_line, &initrd);
    Ok(BootFiles { image: image.map_err(|it| unusable(&it))?, bundle_disk })
}

impl BootFiles {
    pub fn size(&self) -> u64 {
        (self.image.as_bytes().len() + self.bundle_disk.len()) as u64
    }

    /// `file` must be empty. It becomes sparse.
    pub fn write_disk(self, file: &File) -> io::Result<()> {
        let extents = BootDisk::new(&self.image, self.bundle_disk).into_extents();
        extents.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))
    }
}
