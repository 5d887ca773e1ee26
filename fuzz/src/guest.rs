//! What a VM's init reads of its host's: DHCP packets, and the table of its state disk.

use std::os::unix::fs::FileExt;

use donjon_guest::disk::StateDisk;
use donjon_guest::network::dhcp::{DhcpClient, ServerMessage};
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::Digest;

use crate::accepted;
use crate::input::tagged;

const CLIENT: DhcpClient = DhcpClient { hardware_address: [2; 6], transaction: [7; 4] };
const DISK_SIZE: u64 = 33 << 20;

pub fn check(input: &[u8]) -> Option<()> {
    match input.split_first()? {
        (0, packet) => as_packet(packet),
        (_, table) => as_table(table),
    }
}

fn as_packet(packet: &[u8]) -> Option<()> {
    let (ServerMessage::Offer(lease) | ServerMessage::Acknowledgement(lease)) =
        CLIENT.read(packet)?;
    assert!(lease.prefix <= 32 && !lease.address.is_loopback() && !lease.router.is_loopback());
    Some(())
}

/// Whatever a table says, a file can be read and replaced, and nothing is written past the disk.
fn as_table(table: &[u8]) -> Option<()> {
    let device = tempfile::tempfile_in("/dev/shm").unwrap();
    device.set_len(DISK_SIZE).unwrap();
    let length = (table.len() as u32).to_le_bytes();
    let slot = [b"donjon state", &length[..], &Digest::of(table).0, table].concat();
    device.write_all_at(&slot, 0).unwrap();
    let mut disk = accepted(StateDisk::open(device.try_clone().unwrap()))?;
    let Ok(Reply::Names(names)) = disk.serve(Ask::List) else { panic!("there is no list") };
    for file in names {
        disk.serve(Ask::Read { file: file.clone(), offset: 1, length: 1 << 20 }).ok()?;
        disk.serve(Ask::Replace { file, bytes: vec![1].into() }).ok()?;
    }
    assert!(disk.usage() < DISK_SIZE && device.metadata().unwrap().len() == DISK_SIZE);
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut message = CLIENT.discover(None)[..240].to_vec();
    (message[0], message[16]) = (2, 10);
    let headers = [[0x45, 0, 0, 0], [0; 4], [64, 17, 0, 0], [0; 4], [0; 4], [0, 67, 0, 68], [0; 4]];
    let options = [53, 1, 2, 54, 4, 10, 0, 0, 1, 3, 4, 10, 0, 0, 1, 51, 4, 0, 0, 1, 0, 255];
    // The file `root`, of nine bytes in the first two chunks.
    let table = b"\x83\x6astate disk\x01\x81\xa1\x64root\x82\x09\x81\x82\x00\x02";
    vec![tagged(0, [headers.as_flattened(), &message, &options].concat()), tagged(1, table)]
}
