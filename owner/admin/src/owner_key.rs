//! The owner's key: an Ed25519 key in PKCS#8 PEM, which a passphrase may protect.

use std::path::{Path, PathBuf};

use donjon_local_files::{At, Home, credential};
use donjon_protocol::crypto::{Secret, random};
use donjon_protocol::kdf;
use donjon_session::{Error, Result};
use pkcs8::der::pem::PemLabel;
use pkcs8::pkcs5::{pbes2, scrypt};
use pkcs8::{
    AlgorithmIdentifierRef, EncryptedPrivateKeyInfo, LineEnding, ObjectIdentifier, PrivateKeyInfo,
    SecretDocument,
};
use zeroize::Zeroizing;

const ED25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");
/// The DER header of the seed's OCTET STRING (RFC 8410).
const SEED_HEADER: [u8; 2] = [0x04, 0x20];

pub type Passphrase = Zeroizing<String>;

/// Makes the key on first use. `passphrase` is asked only if the key has one.
pub fn load_or_make(
    home: &Home,
    passphrase: impl FnOnce() -> Result<Passphrase>,
) -> Result<Secret> {
    let path = home.owner_key();
    if !credential::exists(&path) {
        donjon_local_files::create_once(&path, to_pem(&Secret::random(), None)?.as_bytes())?;
    }
    let key = parse(&path, &credential::read(&path)?, passphrase)?;
    if path.exists() {
        check_credential(&path, &key)?;
    }
    Ok(key)
}

/// Gives whether the credential beside `path` opens, and fails if it holds another key than `key`.
/// Donjon 0.1.0 does not know about credentials, and makes a new plain key beside one. That new key
/// must never take the place of the real one.
fn check_credential(path: &Path, key: &Secret) -> Result<bool> {
    let for_tpm = credential::path_for(path);
    let opened = std::fs::read(&for_tpm).and_then(|it| credential::decrypt(path, &it));
    let Ok(pem) = opened else { return Ok(false) };
    let (plain, kept) = (path.display(), for_tpm.display());
    let held = parse(&for_tpm, &pem, || Err(Error::Input(format!("{kept} has a passphrase"))))?;
    if held.public_key() != key.public_key() {
        return Err(Error::Input(format!(
            "{plain} and {kept} hold different owner's keys. A command or library of Donjon 0.1.0 \
             may have made the first; move the one that you do not mean to another folder"
        )));
    }
    Ok(true)
}

/// Call this before the credential is replaced or deleted. A credential that does not open may be
/// the only copy of another key, so it is renamed, and its new path is given.
pub fn release_credential(home: &Home, key: &Secret) -> Result<Option<PathBuf>> {
    let (path, for_tpm) = (home.owner_key(), credential::path_for(&home.owner_key()));
    if !for_tpm.exists() || check_credential(&path, key)? {
        return Ok(None);
    }
    Ok(Some(credential::set_aside(&for_tpm)?))
}

fn parse(
    path: &Path,
    bytes: &[u8],
    passphrase: impl FnOnce() -> Result<Passphrase>,
) -> Result<Secret> {
    let text = Zeroizing::new(donjon_local_files::decode(bytes).at("read", path)?);
    let unusable =
        |problem: &str| Error::Input(format!("the owner's key {}: {problem}", path.display()));
    // Mail and password managers add text around a key, and change its line ends.
    let block = text
        .find("-----BEGIN")
        .zip(text.rfind("KEY-----"))
        .and_then(|(from, to)| text.get(from..to + 8));
    let lines: Vec<_> =
        block.unwrap_or_default().lines().map(str::trim).filter(|it| !it.is_empty()).collect();
    let block = Zeroizing::new(lines.join("\n"));
    let (label, mut document) =
        SecretDocument::from_pem(&block).map_err(|_| unusable("it is not a key in PEM"))?;
    if label == EncryptedPrivateKeyInfo::PEM_LABEL {
        let encrypted: EncryptedPrivateKeyInfo =
            document.decode_msg().map_err(|_| unusable("it is damaged"))?;
        let affordable = match encrypted.encryption_algorithm.pbes2().map(|it| &it.kdf) {
            Some(pbes2::Kdf::Scrypt(it)) => {
                kdf::check_scrypt(it.cost_parameter, it.block_size, it.parallelization)
            }
            Some(pbes2::Kdf::Pbkdf2(it)) => kdf::check_rounds(it.iteration_count.into()),
            _ => Ok(()),
        };
        affordable.map_err(|error| unusable(&error.to_string()))?;
        document = encrypted
            .decrypt(passphrase()?.as_bytes())
            .map_err(|_| unusable("wrong passphrase"))?;
    }
    let info =
        document.decode_msg::<PrivateKeyInfo>().ok().filter(|info| info.algorithm.oid == ED25519);
    let seed = info.and_then(|info| info.private_key.strip_prefix(&SEED_HEADER)?.try_into().ok());
    seed.map(Secret).ok_or_else(|| unusable("it is not an Ed25519 key in PKCS#8"))
}

/// Writes the key again, under a new passphrase or none. Gives the same as [`release_credential`].
pub fn protect(home: &Home, key: &Secret, passphrase: Option<&str>) -> Result<Option<PathBuf>> {
    donjon_local_files::replace(&home.owner_key(), to_pem(key, passphrase)?.as_bytes())?;
    let aside = release_credential(home, key)?;
    // The credential is removed, since it would give the key without the passphrase.
    let for_tpm = credential::path_for(&home.owner_key());
    donjon_local_files::if_present(std::fs::remove_file(&for_tpm)).at("remove", for_tpm)?;
    Ok(aside)
}

pub fn to_pem(key: &Secret, passphrase: Option<&str>) -> Result<Zeroizing<String>> {
    let seed = Zeroizing::new([&SEED_HEADER[..], &key.0].concat());
    let info =
        PrivateKeyInfo::new(AlgorithmIdentifierRef { oid: ED25519, parameters: None }, &seed);
    let encode = || -> pkcs8::Result<_> {
        let Some(passphrase) = passphrase else {
            return Ok(SecretDocument::encode_msg(&info)?
                .to_pem(PrivateKeyInfo::PEM_LABEL, LineEnding::LF)?);
        };
        // The highest cost that fits the 32M of memory that OpenSSL allows, so that OpenSSL can
        // open the file too.
        let cost =
            scrypt::Params::new(14, 8, 8, 32).map_err(|_| pkcs8::Error::ParametersMalformed)?;
        let (salt, iv) = (random::<16>(), random());
        let encrypted = info.encrypt_with_params(
            pbes2::Parameters::scrypt_aes256cbc(cost, &salt, &iv)?,
            passphrase,
        )?;
        Ok(encrypted.to_pem(EncryptedPrivateKeyInfo::PEM_LABEL, LineEnding::LF)?)
    };
    encode().map_err(|error| Error::Input(format!("cannot encode the owner's key: {error}")))
}
