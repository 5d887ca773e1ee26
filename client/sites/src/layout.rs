//! The configuration file as it is written. `docs/tls.md` explains each field.

use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The top-level fields of a [`ConfigurationFile`]. If they are written below a table, TOML takes
/// them for fields of that table.
pub const SETTINGS: [&str; 9] = [
    "version",
    "listen",
    "strict_names",
    "max_connections",
    "handshake_timeout",
    "connect_timeout",
    "idle_timeout",
    "drain_timeout",
    "ticket_rotation",
];

/// Read first, since a later version may change any other field.
#[derive(Deserialize)]
pub struct FileVersion {
    pub version: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigurationFile {
    #[serde(rename = "version")]
    _version: u32,
    pub listen: Texts,
    pub strict_names: bool,
    pub max_connections: Option<std::num::NonZeroU32>,
    pub handshake_timeout: Option<String>,
    pub connect_timeout: Option<String>,
    pub idle_timeout: Option<String>,
    pub drain_timeout: Option<String>,
    pub ticket_rotation: Option<String>,
    pub site: Vec<SiteTable>,
    pub tunnel: Vec<TunnelTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "struct Site")]
pub struct SiteTable {
    pub names: Texts,
    pub key: Texts,
    #[serde(default)]
    pub certificate: Texts,
    pub backend: String,
    pub backend_certificate: Option<String>,
    #[serde(default)]
    pub proxy_protocol: bool,
    #[serde(default)]
    pub alpn: Texts,
    #[serde(default)]
    pub client_ca: Texts,
    #[serde(default)]
    pub client_crl: Texts,
    #[serde(default)]
    pub client_optional: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "struct Tunnel")]
pub struct TunnelTable {
    pub listen: String,
    pub connect: String,
    pub server_name: Option<String>,
    #[serde(default)]
    pub server_ca: Texts,
    pub server_certificate: Option<String>,
    pub key: Option<String>,
    pub certificate: Option<String>,
    #[serde(default)]
    pub alpn: Texts,
}

/// One string, or a list of them.
#[derive(Default)]
pub struct Texts(pub Vec<String>);

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Texts {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("text in quotes, or a list of such")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(vec![text.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Self)
    }
}
