//! Makes a bundle into a boot image. The owner does that to measure it, and the host to launch it.
//!
//! The two may run different versions of Donjon. So all that a version may want to change is in the
//! bundle, and this only lays it out.
//!
//! | in the bundle | in the image |
//! |---|---|
//! | `vm/stub`, `vm/kernel`, `vm/command-line` | the EFI program and its sections |
//! | `vm/root/PATH` | `/PATH`: init, its libraries and the kernel's modules |
//! | any other `PATH` outside `vm/` | `/bundle/PATH` |
//! | the label's identity | `/identity` |

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use donjon_local_files::At;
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
pub const GUEST_ROOT: &str = "vm/root/";
/// The image is built in memory, on hosts too.
const MAX_FILES_SIZE: u64 = 1 << 30;

pub fn boot_image(identity: &Identity, tree: &Tree) -> Result<BootImage> {
    let unusable = |why: &dyn std::fmt::Display| Error::Unusable(why.to_string());
    let files = tree.files()?;
    if tree.size() > MAX_FILES_SIZE {
        return Err(unusable(&format_args!("a VM's bundle may take {}", Size(MAX_FILES_SIZE))));
    } else if ![STUB, KERNEL, COMMAND_LINE].iter().all(|name| files.contains_key(*name)) {
        return Err(unusable(&"this bundle was not made for the vm platform"));
    }
    let read = |name: &str| fs::read(tree.root().join(name)).at("read", tree.root().join(name));

    let mut initrd = Initrd::default();
    initrd.add_null_device().map_err(|it| unusable(&it))?;
    initrd.add_file("identity", identity.to_hex().into()).map_err(|it| unusable(&it))?;
    for name in files.keys() {
        let path = match name.strip_prefix(GUEST_ROOT) {
            Some(path) => path.into(),
            None if name.starts_with(OWN_FOLDER) => continue,
            None => format!("bundle/{name}"),
        };
        initrd.add_program(&path, read(name)?).map_err(|it| unusable(&it))?;
    }
    let command_line = String::from_utf8(read(COMMAND_LINE)?).map_err(|it| unusable(&it))?;
    BootImage::new(&read(STUB)?, &read(KERNEL)?, &command_line, &initrd).map_err(|it| unusable(&it))
}

/// `file` must be empty. It becomes sparse.
pub fn write_disk(image: &BootImage, file: &File) -> io::Result<()> {
    let extents = BootDisk::new(image).extents();
    extents.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))
}
