//! Addresses, names and times in a configuration.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use donjon_protocol::sites::{Backend, PROOF_PROTOCOL};
use rustls::pki_types::DnsName;

use crate::Checked;

/// The longest path that `sockaddr_un` holds.
const MAX_SOCKET_PATH: usize = 107;

pub fn host_and_port<'a>(field: &str, text: &'a str) -> Checked<(&'a str, u16)> {
    let parts = text.trim().rsplit_once(':').and_then(|(host, port)| {
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
        let is_host = host.parse::<IpAddr>().is_ok() || DnsName::try_from(host).is_ok();
        Some((host, port.parse().ok().filter(|port| is_host && *port > 0)?))
    });
    parts.ok_or_else(|| format!("{field} `{text}` is not HOST:PORT, such as 127.0.0.1:8080"))
}

/// A name is resolved on the owner's machine, because the enclave's host could give any answer.
pub fn address(field: &str, text: &str) -> Checked<SocketAddr> {
    let found = host_and_port(field, text)?.to_socket_addrs();
    let found = found.map_err(|error| format!("{field} `{text}` cannot be found: {error}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{field} `{text}` has no address"))
}

pub fn backend(text: &str) -> Checked<Backend> {
    let path = match text.split_once(':') {
        _ if text.starts_with('/') => text,
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => path,
        _ => return address("backend", text).map(Backend::Tcp),
    };
    if !path.starts_with('/') || path.len() > MAX_SOCKET_PATH || path.contains(char::is_control) {
        return Err(format!(
            "backend `{text}` must be a whole path of up to {MAX_SOCKET_PATH} bytes, such as \
             unix:/run/app.sock"
        ));
    }
    Ok(Backend::Unix(path.into()))
}

pub fn site_name(text: &str) -> Checked<String> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    if let Ok(address) = name.parse::<IpAddr>() {
        return Ok(address.to_string());
    }
    match DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_ok() {
        true => Ok(name),
        false => Err(format!(
            "`{text}` is not a name such as example.org or *.example.org; write an international \
             name in its xn-- form"
        )),
    }
}

pub fn protocols(names: Vec<String>) -> Checked<Vec<String>> {
    let is_bad =
        |name: &&String| !(1..256).contains(&name.len()) || name.as_bytes() == PROOF_PROTOCOL;
    match names.iter().find(is_bad) {
        Some(name) => Err(format!("alpn cannot have `{name}`; usual ones are h2 and http/1.1")),
        None => Ok(names),
    }
}

/// `default` and `most` are in seconds.
pub fn time(field: &str, text: Option<&str>, default: u64, most: u64) -> Checked<Duration> {
    let (Some(text), most) = (text, Duration::from_secs(most)) else {
        return Ok(Duration::from_secs(default));
    };
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero() && *time <= most);
    time.ok_or_else(|| {
        let most = humantime::format_duration(most);
        format!("{field} `{text}` is not a time such as 500ms or 5s, above 0 and up to {most}")
    })
}
