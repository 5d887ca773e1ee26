//! How much work a key file may ask for to stretch its passphrase.

/// The most rounds of PBKDF2 and of the older password-based schemes, summed over a file.
const MAX_ROUNDS: u64 = 30_000_000;
/// The most rounds of OpenSSH's bcrypt. Each of them takes milliseconds.
const MAX_BCRYPT_ROUNDS: u32 = 4096;
const MAX_SCRYPT_MEMORY: u128 = 1 << 30;
/// The product of N, r and p.
const MAX_SCRYPT_WORK: u128 = 1 << 25;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its encryption asks for more than {0}; it is most likely damaged")]
pub struct TooCostly(&'static str);

pub fn check_rounds(rounds: u64) -> Result<(), TooCostly> {
    if rounds <= MAX_ROUNDS { Ok(()) } else { Err(TooCostly::ROUNDS) }
}

pub fn check_bcrypt(rounds: u32) -> Result<(), TooCostly> {
    if rounds <= MAX_BCRYPT_ROUNDS { Ok(()) } else { Err(TooCostly("4,096 rounds of bcrypt")) }
}

/// With the parameters of RFC 7914.
pub fn check_scrypt(n: u64, r: u16, p: u16) -> Result<(), TooCostly> {
    let (n, r, p) = (u128::from(n), u128::from(r), u128::from(p));
    match () {
        () if 128 * r * (n + p) > MAX_SCRYPT_MEMORY => Err(TooCostly("1G of memory")),
        () if n * r * p > MAX_SCRYPT_WORK => Err(TooCostly("2^25 rounds of scrypt")),
        () => Ok(()),
    }
}

impl TooCostly {
    pub const ROUNDS: Self = Self("30 million rounds");
}
