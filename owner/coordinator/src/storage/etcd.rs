//! Entries in an etcd cluster, through the JSON gateway of its API of version 3.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_local_files::read_text;
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::{Storage, Versioned};

const PREFIX: &str = "donjon/coordinator/";
/// For each member.
const TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_CONNECTIONS: usize = 64;

pub struct EtcdOptions {
    pub urls: Vec<String>,
    /// A file of CA certificates.
    pub authorities: Option<PathBuf>,
    /// The files of a certificate and its key.
    pub credentials: Option<(PathBuf, PathBuf)>,
}

pub struct EtcdStorage {
    agent: Agent,
    members: Vec<String>,
    /// The member that has last answered.
    preferred: AtomicUsize,
}

impl EtcdStorage {
    pub fn new(options: &EtcdOptions) -> Result<Self> {
        let members = options.urls.iter().map(|url| member(url)).collect::<Result<_>>()?;
        let authorities = options.authorities.as_deref().map(certificates).transpose()?;
        let credentials = options.credentials.as_ref().map(|(certificate, path)| {
            let key = PrivateKey::from_pem(read_text(path)?.as_bytes());
            let key = key.ok().with_context(|| {
                format!("{} holds no unencrypted private key in PEM", path.display())
            })?;
            let (chain, provider) =
                (certificates(certificate)?, rustls::crypto::aws_lc_rs::default_provider());
            let ders = chain.iter().map(|it| it.der().to_vec().into()).collect();
            let der = key.der().to_vec().try_into().map_err(anyhow::Error::msg)?;
            // The HTTP library would panic over a pair that does not fit.
            rustls::sign::CertifiedKey::from_der(ders, der, &provider).with_context(|| {
                format!("{} is not the key of {}", path.display(), certificate.display())
            })?;
            anyhow::Ok(ClientCert::new_with_certs(&chain, key))
        });
        let tls = TlsConfig::builder()
            .root_certs(
                authorities
                    .map_or(RootCerts::PlatformVerifier, |it| RootCerts::new_with_certs(&it)),
            )
            .client_cert(credentials.transpose()?)
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_connections(IDLE_CONNECTIONS)
            .max_idle_connections_per_host(IDLE_CONNECTIONS)
            .timeout_global(Some(TIMEOUT));
        let storage = Self { agent: config.build().new_agent(), members, preferred: 0.into() };
        // It starts all the same, since etcd may be starting too.
        if let Err(fault) = storage.get("") {
            donjon_launcher::log(format_args!("donjon: {fault}"));
        }
        Ok(storage)
    }

    /// Each request can be sent again to another member: a write that was made fails its comparison.
    fn call(&self, method: &str, request: &Value) -> Result<Value, Fault> {
        let (first, mut failures) = (self.preferred.load(Relaxed), Vec::new());
        for index in (0..self.members.len()).map(|step| (first + step) % self.members.len()) {
            match self.call_member(&self.members[index], method, request) {
                Ok(answer) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(answer);
                }
                Err(error) => failures.push(format!(
                    "{}: {}",
                    self.members[index],
                    Escaped(&error.to_string())
                )),
            }
        }
        failures.sort();
        Err(Fault::host(format!("etcd does not answer ({})", failures.join(", "))))
    }

    fn call_member(&self, member: &str, method: &str, request: &Value) -> Result<Value> {
        // With this header, a member that is cut off from its leader fails at once.
        let post = self
            .agent
            .post(format!("{member}/v3/kv/{method}"))
            .header("Grpc-Metadata-Hasleader", "true");
        let mut response = post.send(request.to_string())?;
        let body = response.body_mut().read_to_vec()?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let problem = answer["message"].as_str().unwrap_or("it is not etcd 3.4 or newer");
        ensure!(response.status().is_success() && answer["header"].is_object(), "{problem:.200}");
        Ok(answer)
    }
}

fn member(url: &str) -> Result<String> {
    let uri = url.trim().parse::<Uri>().ok().filter(|it| matches!(it.path(), "" | "/"));
    let parts = uri.as_ref().and_then(|it| it.scheme_str().zip(it.authority()));
    let parts = parts
        .filter(|(scheme, at)| matches!(*scheme, "http" | "https") && !at.as_str().contains('@'));
    let (scheme, authority) = parts.context("write each member of --etcd as https://HOST:PORT")?;
    let host = authority.host().trim_matches(['[', ']']);
    if scheme == "http"
        && host != "localhost"
        && !host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
    {
        donjon_launcher::log(format_args!(
            "donjon: whoever can reach or intercept http://{authority} can roll enclaves back; use https with --etcd-cert"
        ));
    }
    Ok(format!("{scheme}://{authority}"))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let text = read_text(path)?;
    let found = Vec::from_iter(parse_pem(text.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }));
    ensure!(!found.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(found)
}

fn key(id: &str) -> String {
    BASE64_STANDARD.encode(format!("{PREFIX}{id}"))
}

/// The gateway writes numbers of 64 bits as text.
fn revision(value: &Value) -> Result<u64, Fault> {
    value.as_str().and_then(|it| it.parse().ok()).ok_or_else(unfitting)
}

fn unfitting() -> Fault {
    Fault::host("etcd gave an answer that does not fit")
}

impl Storage for EtcdStorage {
    fn get(&self, id: &str) -> Result<Versioned, Fault> {
        let answer = self.call("range", &json!({ "key": key(id) }))?;
        let Some(found) = answer["kvs"].get(0) else { return Ok(Versioned::default()) };
        let bytes = found["value"].as_str().and_then(|it| BASE64_STANDARD.decode(it).ok());
        Ok(Versioned {
            version: revision(&found["mod_revision"])?,
            bytes: bytes.ok_or_else(unfitting)?,
        })
    }

    fn swap(&self, id: &str, version: u64, bytes: &[u8]) -> Result<Option<u64>, Fault> {
        let (key, value, version) = (key(id), BASE64_STANDARD.encode(bytes), version.to_string());
        let compare =
            json!({ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": version });
        let put = json!({ "request_put": { "key": key, "value": value } });
        let answer = self.call("txn", &json!({ "compare": [compare], "success": [put] }))?;
        (answer["succeeded"] == true).then(|| revision(&answer["header"]["revision"])).transpose()
    }

    fn erase(&self, id: &str) -> Result<(), Fault> {
        self.call("deleterange", &json!({ "key": key(id) })).map(drop)
    }
}
