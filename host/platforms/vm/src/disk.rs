//! A raw disk that boots the image: a GPT with an EFI system partition, and one for the bundle.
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
const ENTRIES: u32 = 128;
const ENTRY_SIZE: u32 = 128;
const ENTRY_SECTORS: u64 = (ENTRIES * ENTRY_SIZE) as u64 / SECTOR;
const HEADER_SIZE: u32 = 92;

const EFI_SYSTEM_PARTITION: Uuid = uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");
const DATA_PARTITION: Uuid = uuid!("0fc63daf-8483-4772-8e79-3d69d8477de4");
const DISK_ID: Uuid = uuid!("7c1f5b0e-3a64-4d29-9e57-d0b2c8a41f36");
const SYSTEM_ID: Uuid = uuid!("e5a90d73-61cb-4f08-b3d4-2f7a96c05e81");
const BUNDLE_ID: Uuid = uuid!("3b8e6f14-90d2-47a5-a1c7-58e04d92b6f3");

pub struct BootDisk {
    sectors: u64,
    partitions: [Partition; 2],
    image_events: BootEvents,
}

struct Partition {
    kind: Uuid,
    id: Uuid,
    start: u64,
    contents: Vec<u8>,
}

impl Partition {
    fn end(&self) -> u64 {
        (self.start + self.contents.len() as u64).next_multiple_of(MIB)
    }

    fn entry(&self) -> Vec<u8> {
        let sectors = [self.start / SECTOR, self.end() / SECTOR - 1];
        let mut entry = [self.kind, self.id].map(|it| it.to_bytes_le()).concat();
        entry.extend(sectors.map(u64::to_le_bytes).as_flattened());
        // It has no attributes and no name.
        padded(entry, ENTRY_SIZE as usize)
    }
}

impl BootDisk {
    /// `bundle` is what init finds on the second partition, and must not be empty.
    pub fn new(image: &BootImage, bundle: Vec<u8>) -> Self {
        let contents = fat::file_system(image.as_bytes());
        let system = Partition { kind: EFI_SYSTEM_PARTITION, id: SYSTEM_ID, start: MIB, contents };
        let bundle = Partition {
            kind: DATA_PARTITION,
            id: BUNDLE_ID,
            start: system.end(),
            contents: bundle,
        };
        Self {
            sectors: (bundle.end() + MIB).next_multiple_of(SIZE_UNIT) / SECTOR,
            partitions: [system, bundle],
            image_events: image.direct_boot().clone(),
        }
    }

    /// Whether a file that begins with this kilobyte is such a disk.
    pub fn is_start_of_one(start: &[u8; 1024]) -> bool {
        const PLACE_OF_ID: usize = SECTOR as usize + 56;
        start[PLACE_OF_ID..].starts_with(&DISK_ID.to_bytes_le())
    }

    /// The disk's contents, as offsets and the bytes there. All else is zero, and the last ends
    /// where the disk does.
    pub fn into_extents(self) -> [(u64, Vec<u8>); 4] {
        let (last, entries) = (self.sectors - 1, self.entries());
        let spare_entries = last - ENTRY_SECTORS;
        let sector = |bytes| padded(bytes, SECTOR as usize);
        let (header, spare_header) = (self.primary_header(), self.header(last, 1, spare_entries));
        let start = [self.protective_mbr(), sector(header), entries.clone()].concat();
        let [system, bundle] = self.partitions.map(|it| (it.start, it.contents));
        [
            (0, start),
            system,
            bundle,
            (spare_entries * SECTOR, [entries, sector(spare_header)].concat()),
        ]
    }

    /// What is measured when this disk is the first thing that the firmware tries to boot. Each
    /// failed try before it would add events.
    pub fn boot(&self) -> BootEvents {
        // UEFI_GPT_DATA: the header, the number of partitions in use, and their entries.
        let count = self.partitions.len() as u64;
        let table = [self.primary_header(), count.to_le_bytes().into(), self.entries_in_use()];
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
        padded(self.entries_in_use(), (ENTRY_SECTORS * SECTOR) as usize)
    }

    fn entries_in_use(&self) -> Vec<u8> {
        self.partitions.iter().flat_map(Partition::entry).collect()
    }
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
