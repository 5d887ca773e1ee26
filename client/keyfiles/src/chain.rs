//! Certificates, and their order.

use donjon_protocol::encoding::Bytes;
use x509_parser::certificate::X509Certificate;

use crate::armor::{self, Block};
use crate::{Error, Result};

/// In the order of the file. Keys and other blocks among them are passed over.
pub fn read_certificates(file: &[u8]) -> Result<Vec<Bytes>> {
    let certificates = match armor::blocks(file)? {
        Some(blocks) => certificates_in(&blocks)?,
        None => first(file).ok().map(|(der, _)| der.to_vec().into()).into_iter().collect(),
    };
    if certificates.is_empty() { Err(Error::NoCertificate) } else { Ok(certificates) }
}

pub(crate) fn certificates_in(blocks: &[Block]) -> Result<Vec<Bytes>> {
    let names = ["CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE"];
    let blocks = blocks.iter().filter(|block| names.contains(&block.label().as_str()));
    blocks.map(|block| Ok(first(block.contents())?.0.to_vec().into())).collect()
}

/// The certificate at the start of `bytes`, which OpenSSL's trust settings may follow.
pub(crate) fn first(bytes: &[u8]) -> Result<(&[u8], X509Certificate<'_>)> {
    let (rest, parsed) =
        x509_parser::parse_x509_certificate(bytes).map_err(|_| Error::Damaged("a certificate"))?;
    Ok((&bytes[..bytes.len() - rest.len()], parsed))
}

/// The first certificate for this key, then its issuer, and so on. Others are left out.
pub fn order_chain(certificates: Vec<Bytes>, spki: &[u8]) -> Result<Vec<Bytes>> {
    let mut rest = certificates.iter().map(|der| first(der)).collect::<Result<Vec<_>>>()?;
    let mut next = rest.iter().position(|(_, it)| it.public_key().raw == spki);
    let mut chain = Vec::new();
    while let Some(index) = next {
        let (der, certificate) = rest.remove(index);
        chain.push(der.to_vec().into());
        rest.retain(|(other, _)| *other != der);
        // The same name can be written in more than one kind of string.
        let issuer = certificate.issuer().to_string();
        next = rest.iter().position(|(_, it)| it.subject().to_string() == issuer);
        next = next.filter(|_| certificate.subject().to_string() != issuer);
    }
    if chain.is_empty() { Err(Error::OtherKey) } else { Ok(chain) }
}
