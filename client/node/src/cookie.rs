//! The secret that a node shares with its peers.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use donjon_protocol::crypto::Nonce;
use zeroize::Zeroizing;

use crate::Error;

const FILE: &str = ".erlang.cookie";

#[derive(Clone)]
pub struct Cookie(Zeroizing<String>);

impl FromStr for Cookie {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fits =
            (1..256).contains(&text.len()) && text.bytes().all(|it| matches!(it, b' '..=b'~'));
        let cookie = fits.then(|| Self(text.to_owned().into()));
        cookie.ok_or("a cookie is one line of 1 to 255 ASCII characters")
    }
}

impl Cookie {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = donjon_local_files::read_text(path).map_err(|error| error.cause);
        let cookie = text.and_then(|text| text.trim_end().parse().map_err(io::Error::other));
        cookie.map_err(|error| Error::CookieFile(path.display().to_string(), error))
    }

    /// The cookie that `erl` would use. Like `erl`, this makes one if there is none.
    pub fn of_user() -> Result<Self, Error> {
        let homeless = || Error::CookieFile(FILE.into(), io::Error::other("there is no home"));
        let home = std::env::home_dir().ok_or_else(homeless)?;
        let config =
            std::env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let places = [home.join(FILE), config.join("erlang").join(FILE)];
        if let Some(path) = places.iter().find(|path| path.exists()) {
            return Self::read(path);
        }
        let file = File::options().write(true).create_new(true).mode(0o400).open(&places[0]);
        file.and_then(|mut file| file.write_all(Nonce::random().to_string().as_bytes()))
            .map_err(|error| Error::CookieFile(places[0].display().to_string(), error))?;
        Self::read(&places[0])
    }

    /// The digest by which the protocol proves knowledge of the cookie.
    pub(crate) fn digest(&self, challenge: [u8; 4]) -> [u8; 16] {
        let text = Zeroizing::new([&self.0, &*u32::from_be_bytes(challenge).to_string()].concat());
        md5::compute(text.as_bytes()).0
    }
}
