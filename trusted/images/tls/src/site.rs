//! One site's settings for rustls.

use std::sync::Arc;
use std::time::Duration;

use donjon_keystore::Keystore;
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::sites::{self, Clients, PROOF_PROTOCOL, SiteKey};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{CommonState, Error, ServerConfig};

use crate::credentials::{self, SiteCertificates};
use crate::tickets::SiteTicketer;
use crate::upstream::Upstream;

pub struct PreparedSite {
    pub serving: Arc<ServerConfig>,
    /// For visitors who ask for proof. It resumes nothing, so the site's key signs each handshake.
    pub proving: Arc<ServerConfig>,
    pub keys: Vec<SiteKey>,
    pub backend: Arc<Upstream>,
    pub proxy_protocol: bool,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl PreparedSite {
    pub fn new(
        site: &sites::Site,
        rotation: Duration,
        keystore: &Keystore,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Fault> {
        let loaded = site.credentials.iter().map(|it| credentials::load(it, keystore));
        let (certified, keys): (Vec<_>, Vec<_>) = loaded.collect::<Result<_, _>>()?;
        let credentials = Arc::new(SiteCertificates::new(certified));
        let verifier = match &site.clients {
            Some(clients) => client_verifier(clients, provider)?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        // A new authority or CRL invalidates the tickets that were given out under the old ones.
        let audience = Digest::labelled("donjon ticket audience 1", &(&site.names, &site.clients));

        let builder = || ServerConfig::builder_with_provider(provider.clone());
        let mut serving = builder()
            .with_safe_default_protocol_versions()
            .map_err(Fault::failed)?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(credentials.clone());
        serving.alpn_protocols = site.alpn.iter().map(|it| it.clone().into()).collect();
        serving.ignore_client_order = true;
        serving.session_storage = Arc::new(NoServerSessionStorage {});
        serving.ticketer = Arc::new(SiteTicketer { audience, period: rotation });
        serving.send_tls13_tickets = 1;

        let mut proving = builder()
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(Fault::failed)?
            .with_no_client_auth()
            .with_cert_resolver(credentials);
        proving.alpn_protocols = vec![PROOF_PROTOCOL.into()];
        proving.session_storage = Arc::new(NoServerSessionStorage {});
        proving.send_tls13_tickets = 0;

        Ok(Self {
            serving: serving.into(),
            proving: proving.into(),
            keys,
            backend: Upstream::backend(site, provider)?.into(),
            proxy_protocol: site.proxy_protocol,
            verifier,
        })
    }

    /// Verifies the client's certificate again on resumption. Each resumption brings a new ticket,
    /// so without this a certificate would never expire.
    pub fn recheck_client(&self, tls: &CommonState) -> Result<(), Error> {
        match tls.peer_certificates() {
            Some([leaf, rest @ ..]) => {
                self.verifier.verify_client_cert(leaf, rest, UnixTime::now()).map(drop)
            }
            _ if self.verifier.client_auth_mandatory() => Err(Error::NoCertificatesPresented),
            _ => Ok(()),
        }
    }
}

/// If there are CRLs, each issuer in a client's chain must have one.
fn client_verifier(
    clients: &Clients,
    provider: &Arc<CryptoProvider>,
) -> Result<Arc<dyn ClientCertVerifier>, Fault> {
    let roots = credentials::roots(&clients.authorities)?.into();
    let mut builder = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
        .with_crls(clients.revocations.iter().map(|crl| crl.to_vec().into()));
    if !clients.required {
        builder = builder.allow_unauthenticated();
    }
    builder.build().map_err(|error| {
        Fault::failed(format!("client_crl cannot be used: {error}; it must be a version 2 CRL"))
    })
}
