//! A FAT32 file system that holds one program, at `EFI/BOOT/BOOTX64.EFI`. Firmware looks there when
//! it has no boot options of its own.
//!
//! The three folders take a cluster each, and the program's clusters follow them in order.

const SECTOR: usize = 512;
const CLUSTER: usize = 2 * SECTOR;
/// The number of clusters alone makes a file system FAT32. This is safely above the least.
const MIN_CLUSTERS: usize = 1 << 16;
const RESERVED_SECTORS: u16 = 32;
const INFO_SECTOR: u16 = 1;
const SPARE_BOOT_SECTOR: u16 = 6;
const TABLES: u8 = 2;
const FIXED_DISK: u8 = 0xf8;
const END_OF_CHAIN: u32 = 0x0fff_ffff;
/// 1 January 1980, the first date that FAT has.
const DATE: u16 = 1 << 5 | 1;

/// Clusters, which are counted from 2.
const ROOT: u32 = 2;
const EFI: u32 = 3;
const BOOT: u32 = 4;
const PROGRAM: u32 = 5;

/// `program` is not empty, and is smaller than 4 GB.
pub fn file_system(program: &[u8]) -> Vec<u8> {
    let last = PROGRAM + program.len().div_ceil(CLUSTER) as u32 - 1;
    let used = (last + 1 - ROOT) as usize;
    let clusters = used.max(MIN_CLUSTERS);

    let before_program = [0x0fff_ff00 | u32::from(FIXED_DISK)].into_iter().chain([END_OF_CHAIN; 4]);
    let chain = before_program.chain(PROGRAM + 1..=last).chain([END_OF_CHAIN]);
    let table_size = ((clusters + ROOT as usize) * size_of::<u32>()).next_multiple_of(SECTOR);
    let table = padded(chain.flat_map(u32::to_le_bytes).collect(), table_size);

    // A `..` that means the root names cluster 0.
    let program_entry = entry("BOOTX64 EFI", 0, PROGRAM, program.len() as u32);
    let folders = [
        folder_entry("EFI", EFI),
        [folder_entry(".", EFI), folder_entry("..", 0), folder_entry("BOOT", BOOT)].concat(),
        [folder_entry(".", BOOT), folder_entry("..", EFI), program_entry].concat(),
    ];

    let reserved = usize::from(RESERVED_SECTORS) * SECTOR;
    let size = reserved + usize::from(TABLES) * table_size + clusters * CLUSTER;
    let head = [boot_sector(size, table_size), info_sector(clusters - used)].concat();
    let head = [padded(head.clone(), usize::from(SPARE_BOOT_SECTOR) * SECTOR), head].concat();
    let mut volume = padded(head, reserved);
    volume.extend(table.repeat(TABLES.into()));
    volume.extend(folders.into_iter().flat_map(|it| padded(it, CLUSTER)));
    volume.extend(program);
    padded(volume, size)
}

fn boot_sector(size: usize, table_size: usize) -> Vec<u8> {
    let sectors = |bytes: usize| ((bytes / SECTOR) as u32).to_le_bytes();
    with_fields(
        SECTOR,
        &[
            (0, b"\xeb\x58\x90DONJON  "),
            (11, &(SECTOR as u16).to_le_bytes()),
            (13, &[(CLUSTER / SECTOR) as u8]),
            (14, &RESERVED_SECTORS.to_le_bytes()),
            (16, &[TABLES]),
            (21, &[FIXED_DISK]),
            // Sectors in a track, and heads. Nothing uses them, but tools refuse zeros.
            (24, &[1, 0, 1, 0]),
            (32, &sectors(size)),
            (36, &sectors(table_size)),
            (44, &ROOT.to_le_bytes()),
            (48, &INFO_SECTOR.to_le_bytes()),
            (50, &SPARE_BOOT_SECTOR.to_le_bytes()),
            (64, &[0x80, 0, 0x29]),
            (71, b"NO NAME    FAT32   "),
            (510, &[0x55, 0xaa]),
        ],
    )
}

fn info_sector(free_clusters: usize) -> Vec<u8> {
    let (free, next_free_is_unknown) = ((free_clusters as u32).to_le_bytes(), [0xff; 4]);
    with_fields(
        SECTOR,
        &[
            (0, b"RRaA"),
            (484, b"rrAa"),
            (488, &free),
            (492, &next_free_is_unknown),
            (510, &[0x55, 0xaa]),
        ],
    )
}

fn folder_entry(name: &str, cluster: u32) -> Vec<u8> {
    const FOLDER: u8 = 0x10;
    entry(name, FOLDER, cluster, 0)
}

fn entry(name: &str, attributes: u8, cluster: u32, size: u32) -> Vec<u8> {
    with_fields(
        32,
        &[
            (0, format!("{name:11}").as_bytes()),
            (11, &[attributes]),
            (24, &DATE.to_le_bytes()),
            (26, &(cluster as u16).to_le_bytes()),
            (28, &size.to_le_bytes()),
        ],
    )
}

/// Zeros, with each field at its offset.
fn with_fields(size: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for (offset, field) in fields {
        bytes[*offset..][..field.len()].copy_from_slice(field);
    }
    bytes
}

pub fn padded(mut bytes: Vec<u8>, size: usize) -> Vec<u8> {
    bytes.resize(size, 0);
    bytes
}
