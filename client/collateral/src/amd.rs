//! The API of AMD's Key Distribution Service.

use donjon_verifier::{AmdChip, AmdCollateral, AmdProduct, Collateral, Quote};

use crate::http::VendorService;
use crate::{Error, table};

pub(crate) const PUBLIC_SERVICE: &str = "https://kdsintf.amd.com";

/// Tries each product that the report may be from, until one has the key that signed it.
pub(crate) fn fetch(
    service: &VendorService,
    quote: &Quote,
    chip: &AmdChip,
) -> Result<Collateral, Error> {
    let attached = table::leaf(quote)?;
    let mut outcome = Err(Error::Unidentified("the report names no processor"));
    for &product in chip.products {
        match fetch_for(service, product, chip, attached) {
            Ok(collateral) if collateral.matches(quote) => return Ok(Collateral::Amd(collateral)),
            // If no product matches, keep the first, so that the verifier can say what is wrong
            // with it.
            Ok(collateral) => outcome = outcome.or(Ok(Collateral::Amd(collateral))),
            Err(error @ Error::Status { status: 400 | 404, .. }) => {
                outcome = outcome.or(Err(error))
            }
            Err(error) => return Err(error),
        }
    }
    outcome
}

fn fetch_for(
    service: &VendorService,
    product: AmdProduct,
    chip: &AmdChip,
    attached: Option<&[u8]>,
) -> Result<AmdCollateral, Error> {
    let leaf = match attached {
        Some(leaf) => leaf.to_vec(),
        None => service.get(&vcek_path(product, chip)?)?.body,
    };
    let kind = if chip.vlek { "vlek" } else { "vcek" };
    let chain = service.get(&format!("{kind}/v1/{product}/cert_chain"))?.body;
    let crl = service.get(&format!("{kind}/v1/{product}/crl"))?.body;
    AmdCollateral::from_files(&[&leaf, &chain], Some(&crl)).map_err(|error| service.unusable(error))
}

fn vcek_path(product: AmdProduct, chip: &AmdChip) -> Result<String, Error> {
    if chip.vlek {
        return Err(Error::Unidentified(
            "only the cloud provider has this report's VLEK certificate",
        ));
    }
    let id = chip.id.as_ref().ok_or(Error::Unidentified("the host masks the report's chip id"))?;
    let tcb = chip.tcb;
    let fmc = tcb.fmc.map(|level| format!("fmcSPL={level}&")).unwrap_or_default();
    Ok(format!(
        "vcek/v1/{product}/{}?{fmc}blSPL={}&teeSPL={}&snpSPL={}&ucodeSPL={}",
        hex::encode(id),
        tcb.bootloader,
        tcb.tee,
        tcb.snp,
        tcb.microcode
    ))
}
