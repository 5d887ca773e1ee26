//! Where a connection is carried to: a site's back end, or a tunnel's server.

use std::io;
use std::sync::Arc;

use donjon_core::Core;
use donjon_keystore::Keystore;
use donjon_protocol::fault::Fault;
use donjon_protocol::sites::{self, Backend, ServerTrust};
use rustls::client::WantsClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, ConfigBuilder};

use crate::end::StreamEnd;
use crate::pinned::Pinned;
use crate::{credentials, sockets};

pub struct Upstream {
    pub address: Backend,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

impl Upstream {
    pub fn backend(site: &sites::Site, provider: &Arc<CryptoProvider>) -> Result<Self, Fault> {
        let mut tls = None;
        if let Some(certificate) = &site.backend_certificate {
            let trust = ServerTrust::Pinned(certificate.clone());
            // TLS sends no server name for an address, so the back end answers with its default
            // certificate.
            let nobody = ServerName::from(std::net::IpAddr::from([0; 4]));
            tls = Some((trusting(&trust, provider)?.with_no_client_auth().into(), nobody));
        }
        Ok(Self { address: site.backend.clone(), tls })
    }

    pub fn tunnel(
        tunnel: &sites::Tunnel,
        keystore: &Keystore,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Fault> {
        let builder = trusting(&tunnel.server, provider)?;
        let mut settings = match &tunnel.credential {
            None => builder.with_no_client_auth(),
            Some(credential) => {
                let (key, _) = credentials::load(credential, keystore)?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
            }
        };
        settings.alpn_protocols = tunnel.alpn.iter().map(|it| it.clone().into()).collect();
        let name = ServerName::try_from(tunnel.server_name.clone()).map_err(Fault::failed)?;
        Ok(Self { address: Backend::Tcp(tunnel.connect), tls: Some((settings.into(), name)) })
    }

    /// `protocol` is what a site's visitor has agreed on, which the back end must then speak.
    pub fn dial(&self, core: &Core, protocol: Option<&[u8]>) -> io::Result<StreamEnd> {
        let mut end = sockets::dial(core, &self.address, self.tls.is_none())?;
        if let Some((settings, name)) = self.tls.clone() {
            let alpn =
                protocol.map_or_else(|| settings.alpn_protocols.clone(), |it| vec![it.into()]);
            let connection = ClientConnection::new_with_alpn(settings, name, alpn);
            end.start_tls(connection.map_err(io::Error::other)?);
        }
        Ok(end)
    }
}

fn trusting(
    trust: &ServerTrust,
    provider: &Arc<CryptoProvider>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Fault> {
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(Fault::failed)?;
    Ok(match trust {
        ServerTrust::Authorities(all) => builder.with_root_certificates(credentials::roots(all)?),
        ServerTrust::Pinned(certificate) => {
            credentials::public_key(certificate, "the pinned certificate")?;
            let algorithms = provider.signature_verification_algorithms;
            let pinned = Pinned { certificate: certificate.to_vec(), algorithms };
            builder.dangerous().with_custom_certificate_verifier(Arc::new(pinned))
        }
    })
}
