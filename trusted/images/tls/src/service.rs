//! One configuration, made ready for the workers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use donjon_keystore::Keystore;
use donjon_protocol::fault::Fault;
use donjon_protocol::sites::{Configuration, Timeouts};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, cipher_suite};

use crate::credentials::SiteCertificates;
use crate::site::PreparedSite;
use crate::upstream::Upstream;

pub struct PreparedService {
    pub timeouts: Timeouts,
    pub max_connections: usize,
    /// The addresses to listen on. A tunnel's address comes with the server that it leads to.
    pub endpoints: Vec<(SocketAddr, Option<Arc<Upstream>>)>,
    /// Fails every handshake.
    pub no_site: Arc<ServerConfig>,
    by_name: BTreeMap<String, Arc<PreparedSite>>,
    /// By the part of the name that follows `*.`
    by_wildcard: BTreeMap<String, Arc<PreparedSite>>,
    default: Option<Arc<PreparedSite>>,
}

impl PreparedService {
    /// `capacity` is how many connections the enclave can hold.
    pub fn new(
        configuration: &Configuration,
        keystore: &Keystore,
        capacity: usize,
    ) -> Result<Self, Fault> {
        let max_connections = configuration.max_connections.map_or(capacity, |it| it as usize);
        if max_connections > capacity {
            return Err(Fault::limit(format!(
                "max_connections is over the {capacity} that this enclave has room for; each takes \
                 128K of --memory, and two of the descriptors that its host allows"
            )));
        }
        let provider = Arc::new(provider());
        let (mut sites, mut by_name, mut by_wildcard) = (vec![], BTreeMap::new(), BTreeMap::new());
        for site in &configuration.sites {
            let first_name = site.names.first().map_or("", String::as_str);
            let ready = PreparedSite::new(site, configuration.ticket_rotation, keystore, &provider);
            let ready = Arc::new(ready.map_err(about(format!("site {first_name}")))?);
            for name in &site.names {
                match name.strip_prefix("*.") {
                    Some(parent) => by_wildcard.insert(parent.into(), ready.clone()),
                    None => by_name.insert(name.clone(), ready.clone()),
                };
            }
            sites.push(ready);
        }
        let mut endpoints: Vec<_> = configuration.listen.iter().map(|it| (*it, None)).collect();
        for tunnel in &configuration.tunnels {
            let upstream = Upstream::tunnel(tunnel, keystore, &provider);
            let upstream = upstream.map_err(about(format!("tunnel {}", tunnel.listen)))?;
            endpoints.push((tunnel.listen, Some(upstream.into())));
        }
        let no_site = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Fault::failed)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SiteCertificates::default()))
            .into();
        let default = sites.first().filter(|_| !configuration.strict_names).cloned();
        let timeouts = configuration.timeouts;
        Ok(Self { timeouts, max_connections, endpoints, no_site, by_name, by_wildcard, default })
    }

    /// `name` is in lower case, as rustls gives it.
    pub fn site(&self, name: &str) -> Option<&Arc<PreparedSite>> {
        self.named(name.trim_end_matches('.')).or(self.default.as_ref())
    }

    fn named(&self, name: &str) -> Option<&Arc<PreparedSite>> {
        self.by_name.get(name).or_else(|| self.by_wildcard.get(name.split_once('.')?.1))
    }
}

/// Post-quantum key exchange comes first, and of the ciphers the fastest.
fn provider() -> CryptoProvider {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
    ];
    CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() }
}

fn about(subject: String) -> impl Fn(Fault) -> Fault {
    move |fault| Fault { message: format!("{subject}: {fault}"), ..fault }
}
