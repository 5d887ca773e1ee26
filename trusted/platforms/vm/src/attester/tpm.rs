//! The TPM of a simulation. It takes two commands, laid out as in part 3 of TPM 2.0.

use std::fs::File;
use std::io::{self, Read, Write};

use donjon_protocol::evidence::ReportData;
use donjon_protocol::evidence::tpm::{PCR_SELECTION, TpmQuote};
use parking_lot::Mutex;
use rustix::io::Errno;

pub const DEVICE: &str = "/dev/tpm0";
const CREATE_PRIMARY: u32 = 0x131;
const QUOTE: u32 = 0x158;
const ENDORSEMENT_HIERARCHY: [u8; 4] = [0x40, 0, 0, 0x0b];
/// A session with the empty password, after its size.
const AUTHORISATION: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
/// The start of a TPMT_PUBLIC, up to its point.
#[rustfmt::skip]
const KEY_TEMPLATE: [u8; 20] = [
    0, 0x23, 0, 0x0b, // An ECC key, named by SHA-256,
    0, 5, 4, 0x72,    // which stays in the TPM, signs only what the TPM says,
                      // and is not locked out after a few power cuts.
    0, 0, 0, 0x10,    // It has no policy and no cipher,
    0, 0x18, 0, 0x0b, // and signs with ECDSA and SHA-256,
    0, 3, 0, 0x10,    // on P-256, with no KDF.
];
const KEYS_OWN_SCHEME: [u8; 2] = [0, 0x10];

pub struct SoftwareTpm {
    device: Mutex<File>,
    handle: [u8; 4],
    /// As in [`TpmQuote::key`]. The same TPM always derives the same one.
    pub key: Vec<u8>,
}

impl SoftwareTpm {
    pub fn open() -> io::Result<Self> {
        let mut device = File::options().read(true).write(true).open(DEVICE)?;
        let (no_secret, no_point, no_creation_data) = ([0; 4], [0; 4], [0; 6]);
        let public = sized(&[&KEY_TEMPLATE[..], &no_point].concat());
        let parameters = [&sized(&no_secret), &public, &no_creation_data[..]].concat();
        let response = command(&mut device, CREATE_PRIMARY, ENDORSEMENT_HIERARCHY, &parameters)?;
        let parse = || {
            let (handle, rest) = response.split_first_chunk()?;
            let public = take_sized(&mut rest.get(4..)?)?;
            let point = take_pair(public.strip_prefix(&KEY_TEMPLATE)?)?;
            Some((*handle, [&[4], &point[..]].concat()))
        };
        let (handle, key) = parse().ok_or(Errno::BADMSG)?;
        Ok(Self { device: device.into(), handle, key })
    }

    pub fn quote(&self, data: &ReportData) -> io::Result<TpmQuote> {
        let parameters = [&sized(data)[..], &KEYS_OWN_SCHEME, &PCR_SELECTION].concat();
        let response = command(&mut self.device.lock(), QUOTE, self.handle, &parameters)?;
        let parse = || {
            let mut rest = response.get(4..)?;
            let attest = take_sized(&mut rest)?.to_vec().into();
            let signature = take_pair(rest.get(4..)?)?.into();
            Some(TpmQuote { key: self.key.clone().into(), attest, signature, launcher: None })
        };
        Ok(parse().ok_or(Errno::BADMSG)?)
    }
}

/// Gives the response without its header.
fn command(
    device: &mut File,
    code: u32,
    handle: [u8; 4],
    parameters: &[u8],
) -> io::Result<Vec<u8>> {
    const WITH_SESSIONS: [u8; 2] = [0x80, 0x02];
    let body = [&code.to_be_bytes()[..], &handle, &AUTHORISATION, parameters].concat();
    let size = (body.len() as u32 + 6).to_be_bytes();
    device.write_all(&[&WITH_SESSIONS[..], &size, &body].concat())?;
    let mut response = [0; 4096];
    let length = device.read(&mut response)?;
    match response[..length].split_first_chunk::<10>() {
        Some(([.., 0, 0, 0, 0], rest)) => Ok(rest.into()),
        _ => Err(Errno::PROTO.into()),
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (size, rest) = bytes.split_first_chunk()?;
    let taken;
    (taken, *bytes) = rest.split_at_checked(u16::from_be_bytes(*size).into())?;
    Some(taken)
}

/// Two numbers, each widened to 32 bytes.
fn take_pair(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut next = || {
        let number = take_sized(&mut bytes)?;
        Some([[0; 32].get(number.len()..)?, number].concat())
    };
    Some([next()?, next()?].concat())
}
