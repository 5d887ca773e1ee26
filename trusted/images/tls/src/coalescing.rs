//! Browsers reuse an `h2` connection for every name in its certificate. The site is chosen once, in
//! the handshake, so another site's requests and cookies would go to the wrong back end.

use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use donjon_protocol::sites::{Configuration, Site};
use donjon_protocol::text::Escaped;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// `stored_chain` gives the certificates that are kept with a key.
pub fn check(
    Configuration { sites, .. }: &Configuration,
    stored_chain: impl Fn(&str) -> Vec<Bytes>,
) -> Result<(), Fault> {
    for site in sites.iter().filter(|site| site.alpn.iter().any(|it| it == "h2")) {
        let leaves = site.credentials.iter().filter_map(|it| {
            it.chain.first().cloned().or_else(|| stored_chain(&it.key).into_iter().next())
        });
        for name in leaves.flat_map(|leaf| names_in(&leaf).unwrap_or_default()) {
            if let Some(other) = covered(sites, &name).find(|it| it.backend != site.backend) {
                let [own, other] =
                    [site, other].map(|it| it.names.first().map_or("", String::as_str));
                return Err(Fault::failed(format!(
                    "{} speaks h2 with a certificate for {}, so browsers would send it the requests \
                     for {}, which has another back end; give it a certificate of its own, or leave \
                     out h2",
                    Escaped(own),
                    Escaped(&name),
                    Escaped(other)
                )));
            }
        }
    }
    Ok(())
}

fn names_in(leaf: &[u8]) -> Option<Vec<String>> {
    let leaf = Certificate::from_der(leaf).ok()?;
    let (_, SubjectAltName(names)) = leaf.tbs_certificate().get_extension().ok()??;
    let names = names.into_iter().filter_map(|name| match name {
        GeneralName::DnsName(name) => Some(name.as_str().to_ascii_lowercase()),
        _ => None,
    });
    Some(names.collect())
}

/// The sites that serve a host which this name of a certificate is good for.
fn covered<'a>(sites: &'a [Site], name: &'a str) -> impl Iterator<Item = &'a Site> {
    let is_under = |name: &str, wildcard: &str| {
        name.split_once('.').is_some_and(|(_, parent)| wildcard.strip_prefix("*.") == Some(parent))
    };
    // An exact name wins over a site's wildcard.
    let is_exact = sites.iter().flat_map(|site| &site.names).any(|it| it == name);
    let fits =
        move |own: &String| own == name || is_under(own, name) || !is_exact && is_under(name, own);
    sites.iter().filter(move |site| site.names.iter().any(fits))
}
