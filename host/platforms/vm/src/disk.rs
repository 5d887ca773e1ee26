//! A raw disk that boots the image: a GPT with one EFI system partition.
//!
//! Firmware measures the partition table, so nothing in it is random.

use uuid::{Uuid, uuid};

use crate::fat::{self, padded};
use crate::hash::sha384;
use crate::{BootEvents, BootImage};

const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;
/// Google Cloud takes only disks of whole gibibytes.
const SIZE_UNIT: u64 = 1 << 30;
const PARTITION_START: u64 = MIB;
const ENTRIES: u32 = 128;
const ENTRY_SIZE: u32 = 128;
const ENTRY_SECTORS: u64 = (ENTRIES * ENTRY_SIZE) as u64 / SECTOR;
const HEADER_SIZE: u32 = 92;

const EFI_SYSTEM_PARTITION: Uuid = uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");
const DISK_ID: Uuid = uuid!("7c1f5b0e-3a64-4d29-9e57-d0b2c8a41f36");
const PARTITION_ID: Uuid = uuid!("e5a90d73-61cb-4f08-b3d4-2f7a96c05e81");

pub struct BootDisk {
    sectors: u64,
    partition: Vec<u8>,
    image_events: BootEvents,
}

impl BootDisk {
    pub fn new(image: &BootImage) -> Self {
        let partition = fat::file_system(image.as_bytes());
        let size = (PARTITION_START + partition.len() as u64 + MIB).next_multiple_of(SIZE_UNIT);
        Self { sectors: size / SECTOR, partition, image_events: image.direct_boot().clone() }
    }

    /// Whether a file that begins with this kilobyte is such a disk.
    pub fn is_start_of_one(start: &[u8; 1024]) -> bool {
        const PLACE_OF_ID: usize = SECTOR as usize + 56;
        start[PLACE_OF_ID..].starts_with(&DISK_ID.to_bytes_le())
    }

    /// The disk's contents, as offsets and the bytes there. All else is zero, and the last ends
    /// where the disk does.
    pub fn extents(&self) -> [(u64, Vec<u8>); 3] {
        let (last, entries) = (self.sectors - 1, self.entries());
        let spare_entries = last - ENTRY_SECTORS;
        let sector = |bytes| padded(bytes, SECTOR as usize);
        let (header, spare_header) = (self.primary_header(), self.header(last, 1, spare_entries));
        [
            (0, [self.protective_mbr(), sector(header), entries.clone()].concat()),
            (PARTITION_START, self.partition.clone()),
            (spare_entries * SECTOR, [entries, sector(spare_header)].concat()),
        ]
    }

    /// What is measured when this disk is the first thing that the firmware tries to boot. Each
    /// failed try before it would add events.
    pub fn boot(&self) -> BootEvents {
        // UEFI_GPT_DATA: the header, the number of partitions in use, and their entries.
        let table = [self.primary_header(), 1u64.to_le_bytes().into(), self.entry()];
        BootEvents { partition_table: Some(sha384(table)), ..self.image_events.clone() }
    }

    /// Tells tools that know no GPT that the whole disk is in use.
    fn protective_mbr(&self) -> Vec<u8> {
        const FIRST_PARTITION: usize = 446;
        let not_bootable_of_type_gpt = [0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff];
        let length = u32::try_from(self.sectors - 1).unwrap_or(u32::MAX);
        let mut sector = vec![0; FIRST_PARTITION];
        sector.extend(not_bootable_of_type_gpt);
        sector.extend([1, length].map(u32::to_le_bytes).as_flattened());
        sector.resize(SECTOR as usize - 2, 0);
        sector.extend([0x55, 0xaa]);
        sector
    }

    fn primary_header(&self) -> Vec<u8> {
        self.header(1, self.sectors - 1, 2)
    }

    /// The arguments are sectors: this header's, the other header's, and the first of the entries.
    fn header(&self, own: u64, other: u64, entries: u64) -> Vec<u8> {
        const REVISION: u32 = 0x1_0000;
        let (first_usable, last_usable) = (2 + ENTRY_SECTORS, self.sectors - 2 - ENTRY_SECTORS);
        let with_checksum = |checksum| {
            [
                b"EFI PART",
                [REVISION, HEADER_SIZE, checksum, 0].map(u32::to_le_bytes).as_flattened(),
                [own, other, first_usable, last_usable].map(u64::to_le_bytes).as_flattened(),
                &DISK_ID.to_bytes_le(),
                &entries.to_le_bytes(),
                [ENTRIES, ENTRY_SIZE, crc32(&self.entries())].map(u32::to_le_bytes).as_flattened(),
            ]
            .concat()
        };
        with_checksum(crc32(&with_checksum(0)))
    }

    fn entries(&self) -> Vec<u8> {
        padded(self.entry(), (ENTRY_SECTORS * SECTOR) as usize)
    }

    fn entry(&self) -> Vec<u8> {
        let first = PARTITION_START / SECTOR;
        let last = first + self.partition.len() as u64 / SECTOR - 1;
        let mut entry = [EFI_SYSTEM_PARTITION, PARTITION_ID].map(|it| it.to_bytes_le()).concat();
        entry.extend([first, last].map(u64::to_le_bytes).as_flattened());
        // It has no attributes and no name.
        padded(entry, ENTRY_SIZE as usize)
    }
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
