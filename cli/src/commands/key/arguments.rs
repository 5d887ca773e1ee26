//! The command line of `donjon key`.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Name;
use donjon_protocol::keys::{Hash, KeyType, NewKey, check_label};

pub const DEFAULT_STORE: &str = "keys";

#[derive(Args)]
pub struct KeyArgs {
    /// The enclave that holds the keys. The default one is started if there is none
    #[arg(long = "in", value_name = "NAME", global = true, default_value = DEFAULT_STORE)]
    pub store: Name,
    #[command(subcommand)]
    pub command: KeyCommand,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Generate a key inside the enclave
    Gen {
        #[command(flatten)]
        new: NewKeyArgs,
        /// rsa2048, rsa3072, rsa4096, p256, p384 or ed25519
        #[arg(long = "type", value_name = "TYPE")]
        key_type: KeyType,
    },
    /// Move a key in, with the certificates in its file
    Import {
        #[command(flatten)]
        new: NewKeyArgs,
        /// PKCS#8, PKCS#1 or SEC1 in PEM or DER, PKCS#12, or OpenSSH; - is standard input
        #[arg(value_parser = input)]
        file: PathBuf,
        /// A file whose first line is the passphrase. Without it, the terminal is asked
        #[arg(long, value_name = "FILE", value_parser = input)]
        passin: Option<PathBuf>,
    },
    /// List the keys
    List,
    /// Print a public key in PEM
    Pub {
        /// The key, as `donjon key list` shows it
        label: String,
        /// As a line of authorized_keys instead
        #[arg(long)]
        ssh: bool,
        /// Save it instead of printing it
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Print a request for a certificate
    Csr {
        /// The key, as `donjon key list` shows it
        label: String,
        /// The host names or IP addresses that the certificate is for
        #[arg(long, value_name = "NAME", required = true, num_args = 1.., value_delimiter = ',', value_parser = host)]
        dns: Vec<String>,
        /// Save it instead of printing it
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Keep a key's certificate and its issuers beside it, or print them
    Cert {
        /// The key, as `donjon key list` shows it
        label: String,
        /// PEM in any order, or DER
        #[arg(value_parser = input)]
        file: Option<PathBuf>,
    },
    /// Sign a file
    Sign(Sign),
    /// Decrypt a file with an RSA key
    Decrypt(Decrypt),
    /// Save the enclave's signed word that it generated a key, for `donjon verify`
    Attest {
        /// The key, as `donjon key list` shows it
        label: String,
        /// Where to write it
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Delete a key, for good
    Delete {
        /// The key, as `donjon key list` shows it
        label: String,
        /// Do not ask, even at a terminal
        #[arg(long, short)]
        force: bool,
    },
}

#[derive(Args)]
pub struct NewKeyArgs {
    /// The name by which the key is used
    #[arg(value_parser = label)]
    label: String,
    /// Let this RSA key decrypt PKCS#1 v1.5, for old protocols
    #[arg(long)]
    allow_pkcs1_decrypt: bool,
}

impl From<NewKeyArgs> for NewKey {
    fn from(new: NewKeyArgs) -> Self {
        Self { label: new.label, id: None, pkcs1_decrypt: new.allow_pkcs1_decrypt, usage: None }
    }
}

#[derive(Args)]
pub struct Sign {
    /// The key, as `donjon key list` shows it
    pub label: String,
    /// What to sign; - is standard input
    #[arg(value_parser = input)]
    pub file: PathBuf,
    /// Save the signature instead of printing it
    #[arg(long, value_name = "SIG")]
    pub out: Option<PathBuf>,
    /// The hash to sign, with RSA or ECDSA [default: sha256]
    #[arg(long, value_parser = hash(), ignore_case = true)]
    pub hash: Option<Hash>,
    /// RSA-PSS, with a salt as long as the hash
    #[arg(long)]
    pub pss: bool,
}

#[derive(Args)]
pub struct Decrypt {
    /// The key, as `donjon key list` shows it
    pub label: String,
    /// What to decrypt; - is standard input
    #[arg(value_parser = input)]
    pub file: PathBuf,
    /// Save the plaintext instead of printing it
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// The hash of OAEP and of its mask
    #[arg(long, value_parser = hash(), ignore_case = true, default_value = "sha256")]
    pub hash: Hash,
    /// PKCS#1 v1.5 instead of OAEP. A bad ciphertext gives random bytes, and no error
    #[arg(long, conflicts_with = "hash")]
    pub pkcs1: bool,
}

fn label(text: &str) -> Result<String, Fault> {
    check_label(text).map(|()| text.into())
}

fn input(path: &str) -> Result<PathBuf, std::convert::Infallible> {
    Ok(if path == "-" { "/dev/stdin" } else { path }.into())
}

fn hash() -> impl TypedValueParser<Value = Hash> {
    PossibleValuesParser::new(["sha1", "sha224", "sha256", "sha384", "sha512"]).map(|name| {
        match &name["sha".len()..] {
            "1" => Hash::Sha1,
            "224" => Hash::Sha224,
            "256" => Hash::Sha256,
            "384" => Hash::Sha384,
            _ => Hash::Sha512,
        }
    })
}

fn host(text: &str) -> Result<String, &'static str> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    let is_part = |part: &str| {
        (1..=63).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_name =
        name.len() <= 253 && name.strip_prefix("*.").unwrap_or(&name).split('.').all(is_part);
    if is_name || name.parse::<std::net::IpAddr>().is_ok() {
        return Ok(name);
    }
    Err("write a host name such as example.org or *.example.org, with no scheme or port, and an \
         international one in its xn-- form")
}
