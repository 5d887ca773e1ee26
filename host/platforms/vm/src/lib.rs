//! The boot image of a confidential VM, and what its evidence must show.
//!
//! A [`BootImage`] is one EFI program, which holds a kernel, its command line and an [`Initrd`].
//! Firmware starts it directly, or from a [`BootDisk`]. The same inputs always give the same bytes.
//!
//! | evidence | covers the firmware | covers the image |
//! |---|---|---|
//! | TDX | [`Firmware::mrtd`] | [`BootEvents::rtmr1`] and [`BootEvents::rtmr2`] |
//! | SEV-SNP | [`SnpFirmware::launch_digest`] | the same digest |
//! | a TPM, in simulation | | [`BootEvents::pcrs`] |
//!
//! RTMR0 depends on the machine's memory and devices, and cannot be computed from any file. It
//! covers the firmware's variables, so it must be judged too. Nothing here extends RTMR3.
//!
//! This crate does no I/O and reads no clock.

#![forbid(unsafe_code)]

mod disk;
mod events;
mod fat;
mod firmware;
mod hash;
mod image;
mod initrd;
mod pe;

pub use disk::BootDisk;
pub use events::BootEvents;
pub use firmware::{
    Firmware, FirmwareError, KernelHashes, SnpFirmware, SnpSection, SnpSectionKind, Vcpus,
};
pub use hash::Sha384;
pub use image::{BootImage, COMMAND_LINE, ImageError};
pub use initrd::{Initrd, InitrdError};
