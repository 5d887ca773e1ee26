//! Collateral that the user keeps in a file or a folder.

use std::path::Path;

use donjon_verifier::{AmdCollateral, Collateral, CollateralError, Quote, QuoteOrigin};

use crate::Error;

const JSON: &str = "collateral.json";

/// Reads a JSON file, or a folder.
///
/// The folder holds `collateral.json` or, for SEV-SNP, `vcek` or `vlek`, a `chain` (also spelt
/// `cert_chain`, or split into `ask` or `asvk`, and `ark`) and perhaps a `crl`, each as `.der` or
/// `.pem`.
pub fn read(path: &Path, quote: &Quote) -> Result<Collateral, Error> {
    if !path.is_dir() {
        return Collateral::from_bytes(&contents(path)?).map_err(|error| invalid(path, &error));
    }
    let json = path.join(JSON);
    match quote.origin() {
        _ if json.is_file() => read(&json, quote),
        QuoteOrigin::Intel(_) => Err(Error::Missing { folder: path.into(), wanted: JSON }),
        QuoteOrigin::Amd(chip) => read_amd(path, chip.vlek).map(Collateral::Amd),
    }
}

fn read_amd(folder: &Path, vlek: bool) -> Result<AmdCollateral, Error> {
    let find = |stems: &[&str]| {
        let names = stems.iter().flat_map(|stem| [format!("{stem}.der"), format!("{stem}.pem")]);
        let path = names.map(|name| folder.join(name)).find(|path| path.exists());
        path.map(|path| contents(&path)).transpose()
    };
    let require = |stems: &[&str], wanted| {
        find(stems)?.ok_or_else(|| Error::Missing { folder: folder.into(), wanted })
    };
    let (leaf, chain) = if vlek {
        let leaf = require(&["vlek"], "vlek.der, and a VLEK signed this report")?;
        (leaf, require(&["chain", "cert_chain", "asvk", "ask"], "chain.pem (the ASVK and ARK)")?)
    } else {
        let leaf = require(&["vcek"], "vcek.der, and a VCEK signed this report")?;
        (leaf, require(&["chain", "cert_chain", "ask"], "chain.pem (the ASK and ARK)")?)
    };
    let root = find(&["ark"])?.unwrap_or_default();
    AmdCollateral::from_files(&[&leaf, &chain, &root], find(&["crl"])?.as_deref())
        .map_err(|error| invalid(folder, &error))
}

pub(crate) fn contents(path: &Path) -> Result<Vec<u8>, Error> {
    donjon_local_files::read(path, Collateral::MAX_LEN as u64)
        .map_err(|error| Error::Read { path: path.into(), cause: error.cause })
}

fn invalid(path: &Path, error: &CollateralError) -> Error {
    Error::File { path: path.into(), problem: error.to_string() }
}
