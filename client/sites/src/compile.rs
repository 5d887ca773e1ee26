//! Compiles the owner's configuration file into what is sent to the enclave.

use std::collections::BTreeSet;
use std::path::Path;

use donjon_protocol::control::SHUTDOWN_GRACE;
use donjon_protocol::sites::{
    Backend, Clients, Configuration, Credential, ServerTrust, Site, Timeouts, Tunnel,
};
use donjon_protocol::text::Escaped;
use donjon_session::{Error, Result};
use rustls::pki_types::ServerName;

use crate::files::{self, CertificateFiles};
use crate::values::{self, time};
use crate::{Checked, layout};

const HOUR: u64 = 3600;

pub struct Compiled {
    pub configuration: Configuration,
    /// For the owner to see, and safe for a terminal.
    pub notices: Vec<String>,
}

/// Paths in the file are taken from its own folder.
pub fn read(path: &Path) -> Result<Compiled> {
    let mut files = CertificateFiles { folder: path.parent().unwrap_or(path), notices: Vec::new() };
    let configuration = files::read_text(path)
        .and_then(|text| parse(&text))
        .and_then(|file| compile(file, &mut files))
        .map_err(|problem| Error::Input(escaped(&format!("{}: {problem}", path.display()))))?;
    Ok(Compiled { configuration, notices: files.notices.iter().map(|it| escaped(it)).collect() })
}

fn escaped(text: &str) -> String {
    Escaped(text).to_string()
}

fn parse(text: &str) -> Checked<layout::ConfigurationFile> {
    match from_toml::<layout::FileVersion>(text)?.version {
        Some(version @ 2..) => {
            Err(format!("it has format version {version}; a newer Donjon is needed to read it"))
        }
        _ => from_toml(text),
    }
}

fn from_toml<T: serde::de::DeserializeOwned>(text: &str) -> Checked<T> {
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |it| it.start.min(text.len()))];
        let line = before.iter().filter(|byte| **byte == b'\n').count() + 1;
        let fix = match text.lines().nth(line - 1) {
            Some(line) if line.contains('\u{a0}') => {
                "; the line has a no-break space, so retype it"
            }
            _ => likely_fix(error.message()),
        };
        format!("line {line}: {}{fix}", error.message())
    })
}

fn likely_fix(message: &str) -> &'static str {
    let unknown = message.strip_prefix("unknown field `").and_then(|it| it.split('`').next());
    match unknown {
        Some(field) if layout::SETTINGS.contains(&field) => {
            "; it goes above the first [[site]] or [[tunnel]]"
        }
        None if message.contains("map, expected a sequence") => {
            "; write [[site]] or [[tunnel]], in two pairs of brackets"
        }
        _ => "",
    }
}

fn compile(
    file: layout::ConfigurationFile,
    files: &mut CertificateFiles,
) -> Checked<Configuration> {
    match (file.listen.0.is_empty(), file.site.is_empty()) {
        (true, false) => {
            return Err("above the first [[site]], write listen = \"0.0.0.0:443\"".into());
        }
        (false, true) => return Err("it has `listen`, but no [[site]]".into()),
        (true, true) if file.tunnel.is_empty() => {
            return Err("it has no [[site]] or [[tunnel]]".into());
        }
        _ => {}
    }
    let sites = file.site.into_iter().map(|it| {
        let name = it.names.0.first().cloned().ok_or("a site has no `names`")?;
        site(it, files).map_err(|problem| format!("site {name}: {problem}"))
    });
    let sites: Vec<_> = sites.collect::<Checked<_>>()?;
    let tunnels = file.tunnel.into_iter().map(|it| {
        let name = it.listen.clone();
        tunnel(it, files).map_err(|problem| format!("tunnel {name}: {problem}"))
    });
    let tunnels: Vec<_> = tunnels.collect::<Checked<_>>()?;
    let listen = file.listen.0.iter().map(|it| values::address("listen", it));
    let listen: Vec<_> = listen.collect::<Checked<_>>()?;

    if let Some(name) = repeated(sites.iter().flat_map(|site| &site.names)) {
        return Err(format!(
            "{name} is named twice; for RSA beside ECDSA, give one site lists as `key` and \
             `certificate`"
        ));
    }
    if let Some(address) = repeated(listen.iter().chain(tunnels.iter().map(|it| &it.listen))) {
        return Err(format!("it listens on {address} twice"));
    }
    let is_backend = |door: &&_| sites.iter().any(|site| site.backend == Backend::Tcp(**door));
    if let Some(address) = listen.iter().find(is_backend) {
        return Err(format!(
            "backend {address} is where it listens itself; name the server's port"
        ));
    }
    bypass(&sites).map_or(Ok(()), Err)?;
    let timeouts = Timeouts {
        handshake: time("handshake_timeout", file.handshake_timeout.as_deref(), 10, HOUR)?,
        connect: time("connect_timeout", file.connect_timeout.as_deref(), 10, HOUR)?,
        idle: time("idle_timeout", file.idle_timeout.as_deref(), 600, 365 * 24 * HOUR)?,
        drain: time("drain_timeout", file.drain_timeout.as_deref(), 5, SHUTDOWN_GRACE.as_secs())?,
    };
    Ok(Configuration {
        listen,
        sites,
        tunnels,
        strict_names: file.strict_names,
        timeouts,
        max_connections: file.max_connections.map(Into::into),
        ticket_rotation: time("ticket_rotation", file.ticket_rotation.as_deref(), HOUR, 6 * HOUR)?,
    })
}

/// Finds a site whose demand for client certificates could be bypassed. A client chooses its site
/// in the handshake, and may then ask a shared back end for any other site.
fn bypass(sites: &[Site]) -> Option<String> {
    let mut guarded =
        sites.iter().filter(|site| site.clients.as_ref().is_some_and(|it| it.required));
    guarded.find_map(|site| {
        let other =
            sites.iter().find(|it| it.backend == site.backend && it.clients != site.clients)?;
        Some(format!(
            "{} demands client certificates, but the clients of {} would reach its back end too; \
             give it a back end of its own, such as another port of that server",
            site.names[0], other.names[0]
        ))
    })
}

fn repeated<T: Ord + Copy>(all: impl IntoIterator<Item = T>) -> Option<T> {
    let mut seen = BTreeSet::new();
    all.into_iter().find(|item| !seen.insert(*item))
}

fn site(site: layout::SiteTable, files: &mut CertificateFiles) -> Checked<Site> {
    let names = site.names.0.iter().map(|it| values::site_name(it)).collect::<Checked<Vec<_>>>()?;
    let (keys, certificates) = (&site.key.0, &site.certificate.0);
    if keys.is_empty() || ![0, keys.len()].contains(&certificates.len()) {
        return Err("give one `certificate` for each `key`, in the same order".into());
    }
    let mut credentials = Vec::new();
    for (index, key) in keys.iter().enumerate() {
        let credential = credential(key, certificates.get(index), files)?;
        if let Some(leaf) = credential.chain.first() {
            files.note_uncovered(&credential.source, leaf, &names);
        }
        credentials.push(credential);
    }
    Ok(Site {
        names,
        credentials,
        clients: clients(&site, files)?,
        alpn: values::protocols(site.alpn.0)?,
        backend: values::backend(&site.backend)?,
        backend_certificate: site.backend_certificate.map(|it| files.pinned(&it)).transpose()?,
        proxy_protocol: site.proxy_protocol,
    })
}

fn credential(
    key: &str,
    certificate: Option<&String>,
    files: &mut CertificateFiles,
) -> Checked<Credential> {
    Ok(Credential {
        key: key.into(),
        chain: certificate.map_or(Ok(Vec::new()), |name| files.chain(name))?,
        source: certificate.map_or("the key store", String::as_str).into(),
    })
}

fn clients(site: &layout::SiteTable, files: &mut CertificateFiles) -> Checked<Option<Clients>> {
    if site.client_ca.0.is_empty() {
        return match site.client_optional || !site.client_crl.0.is_empty() {
            true => Err("client_crl and client_optional need a client_ca".into()),
            false => Ok(None),
        };
    }
    let revocations = site.client_crl.0.iter().map(|name| files.revocations(name));
    Ok(Some(Clients {
        revocations: revocations.collect::<Checked<Vec<_>>>()?.concat(),
        authorities: files.authorities(&site.client_ca.0)?,
        required: !site.client_optional,
    }))
}

fn tunnel(tunnel: layout::TunnelTable, files: &mut CertificateFiles) -> Checked<Tunnel> {
    let listen = values::address("listen", &tunnel.listen)?;
    if !listen.ip().is_loopback() {
        return Err("whoever reaches it speaks with its key; listen on 127.0.0.1 or [::1]".into());
    }
    let server = match (&tunnel.server_ca.0[..], &tunnel.server_certificate) {
        ([], Some(name)) => ServerTrust::Pinned(files.pinned(name)?),
        (names @ [_, ..], None) => ServerTrust::Authorities(files.authorities(names)?),
        _ => return Err("give it either server_ca or server_certificate".into()),
    };
    let (host, _) = values::host_and_port("connect", &tunnel.connect)?;
    let server_name = tunnel.server_name.unwrap_or(host.into());
    ServerName::try_from(server_name.as_str())
        .map_err(|_| format!("server_name `{server_name}` is not a name or an address"))?;
    let credential = match (&tunnel.key, &tunnel.certificate) {
        (Some(key), certificate) => Some(credential(key, certificate.as_ref(), files)?),
        (None, Some(_)) => return Err("its `certificate` needs a `key`".into()),
        (None, None) => None,
    };
    let connect = values::address("connect", &tunnel.connect)?;
    if connect == listen {
        return Err("it would connect to itself".into());
    }
    Ok(Tunnel {
        listen,
        connect,
        server_name,
        server,
        credential,
        alpn: values::protocols(tunnel.alpn.0)?,
    })
}
