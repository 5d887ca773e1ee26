//! The certificates and CRLs that a configuration names.

use std::path::Path;

use donjon_protocol::encoding::Bytes;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use x509_parser::prelude::{FromDer, X509Certificate};
use x509_parser::time::ASN1Time;

use crate::Checked;

const MAX_TEXT: u64 = 4 << 20;
const MAX_CRL: u64 = 64 << 20;

fn read(path: &Path, limit: u64) -> Checked<Vec<u8>> {
    donjon_local_files::read(path, limit).map_err(|error| error.to_string())
}

pub fn read_text(path: &Path) -> Checked<String> {
    let text = donjon_local_files::read(path, MAX_TEXT).map_err(|error| error.cause);
    text.and_then(|bytes| donjon_local_files::decode(&bytes)).map_err(|error| error.to_string())
}

pub struct CertificateFiles<'a> {
    /// The configuration file's folder, which relative paths start from.
    pub folder: &'a Path,
    /// Notes on what was corrected, and on what will be served although clients may reject it.
    pub notices: Vec<String>,
}

impl CertificateFiles<'_> {
    pub fn certificates(&self, name: &str) -> Checked<Vec<Bytes>> {
        let bytes = read(&self.folder.join(name), MAX_TEXT)?;
        donjon_keyfiles::read_certificates(&bytes).map_err(|error| format!("{name}: {error}"))
    }

    pub fn authorities(&self, names: &[String]) -> Checked<Vec<Bytes>> {
        let files = names.iter().map(|name| self.certificates(name));
        Ok(files.collect::<Checked<Vec<_>>>()?.concat())
    }

    /// The file's certificates, in order from the leaf up to the root.
    pub fn chain(&mut self, name: &str) -> Checked<Vec<Bytes>> {
        let given = self.certificates(name)?;
        let parsed = given.iter().map(|der| X509Certificate::from_der(der).map(|(_, it)| it));
        let parsed: Vec<_> =
            parsed.collect::<Result<_, _>>().map_err(|it| format!("{name}: {it}"))?;
        let has_issued = |issuer: &X509Certificate| {
            parsed.iter().any(|it| it.issuer() == issuer.subject() && it.subject() != it.issuer())
        };
        let leaf = parsed.iter().min_by_key(|it| (has_issued(it), it.is_ca()));
        let leaf = leaf.ok_or_else(|| format!("{name} has no certificate"))?;
        let chain = donjon_keyfiles::order_chain(given.clone(), leaf.public_key().raw)
            .map_err(|error| format!("{name}: {error}"))?;
        if chain != given {
            self.notices
                .push(format!("{name} is out of order, or has more than one chain; it is mended"));
        }
        if !leaf.validity().is_valid() {
            let (from, to) = (leaf.validity().not_before, leaf.validity().not_after);
            self.notices.push(format!("{name} is valid only from {from} to {to}"));
        }
        Ok(chain)
    }

    pub fn pinned(&mut self, name: &str) -> Checked<Bytes> {
        Ok(self.chain(name)?.swap_remove(0))
    }

    pub fn note_uncovered(&mut self, file: &str, leaf: &[u8], names: &[String]) {
        let leaf = CertificateDer::from(leaf);
        let Ok(leaf) = ParsedCertificate::try_from(&leaf) else { return };
        let is_covered = |name: &&String| {
            ServerName::try_from(name.replacen('*', "any", 1))
                .is_ok_and(|name| rustls::client::verify_server_name(&leaf, &name).is_ok())
        };
        for name in names.iter().filter(|name| !is_covered(name)) {
            self.notices.push(format!("{file} is not valid for {name}; clients may refuse it"));
        }
    }

    pub fn revocations(&mut self, name: &str) -> Checked<Vec<Bytes>> {
        let bytes = read(&self.folder.join(name), MAX_CRL)?;
        let lists: Vec<Bytes> = match donjon_keyfiles::blocks(&bytes) {
            Ok(Some(blocks)) => {
                let lists = blocks.iter().filter(|block| block.label() == "X509 CRL");
                lists.map(|block| block.contents().to_vec().into()).collect()
            }
            Ok(None) => vec![bytes.into()],
            Err(error) => return Err(format!("{name}: {error}")),
        };
        let no_list = || format!("{name} has no CRL that can be read, in PEM or DER");
        for list in &lists {
            let (_, list) = x509_parser::parse_x509_crl(list).map_err(|_| no_list())?;
            if let Some(due) = list.next_update().filter(|due| *due < ASN1Time::now()) {
                self.notices.push(format!("{name} was due to be replaced at {due}"));
            }
        }
        if lists.is_empty() { Err(no_list()) } else { Ok(lists) }
    }
}
