//! Chooses the CA certificates that a workload gets.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use donjon_host::bundle::Tree;
use donjon_session::record::Packed;

use crate::Owner;
use crate::bundle_files::{BundleFiles, certificate_authorities};
use crate::options::LaunchOptions;

/// Sets the CA certificates to pack. Gives the file that they come from, unless it is the system's.
pub fn choose(
    owner: &Owner,
    contents: &mut BundleFiles,
    earlier: Option<&Packed>,
    old: Option<&Tree>,
    launch: &LaunchOptions,
) -> Result<Option<PathBuf>> {
    let whole = |path: PathBuf| std::path::absolute(path).ok();
    let ambient = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).and_then(whole);
    let recorded = earlier.and_then(|earlier| earlier.certificates.clone());
    let kept = old.and_then(certificate_authorities);
    let named = match (&launch.certificates, kept) {
        (Some(path), _) => {
            let text = donjon_local_files::read(path, 16 << 20)?;
            ensure!(
                String::from_utf8_lossy(&text).contains("CERTIFICATE-----"),
                "{} has no certificate in PEM",
                path.display()
            );
            whole(path.clone())
        }
        (None, Some(kept)) if !launch.refresh => {
            if ambient.is_some() && ambient != recorded {
                owner.notice(
                    "the CA certificates stay, whatever SSL_CERT_FILE says; --certificates replaces them",
                );
            }
            contents.authorities = Some(kept);
            return Ok(recorded);
        }
        (None, Some(_)) if recorded.as_ref().is_some_and(|it| !it.exists()) => bail!(
            "the CA certificates {} are gone; name a file of them with --certificates",
            recorded.unwrap_or_default().display()
        ),
        (None, _) => recorded.or(ambient),
    };
    contents.authorities = named.clone();
    Ok(named.filter(|path| path.to_str().is_some()))
}
