//! A node's name, and the host by which its peers will find it.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::str::FromStr;

/// `NAME` or `NAME@HOST`.
#[derive(Clone)]
pub struct NodeName {
    alive: String,
    host: Option<String>,
}

impl FromStr for NodeName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (alive, host) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_made_of = |part: &str, signs: &str| {
            (1..128).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
        };
        if is_made_of(alive, "_-") && host.is_none_or(|host| is_made_of(host, "_-.")) {
            return Ok(Self { alive: alive.into(), host: host.map(Into::into) });
        }
        Err("a node is named NAME or NAME@HOST, in letters, digits, dashes and underscores")
    }
}

impl NodeName {
    pub(crate) fn alive(&self) -> &str {
        &self.alive
    }

    /// The host part of the node's name, and the loopback address to listen on. By default the host
    /// is the machine's short name, as for `erl -sname`. If that does not resolve to loopback and
    /// the node is `on_loopback`, peers would not find the node, so it is `localhost`.
    pub(crate) fn host(&self, on_loopback: bool) -> (String, Ipv4Addr) {
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = self.host.as_deref().unwrap_or(machine.split('.').next().unwrap_or_default());
        let mut addresses = (host, 0).to_socket_addrs().into_iter().flatten();
        let first =
            addresses.find_map(|it| if let IpAddr::V4(ip) = it.ip() { Some(ip) } else { None });
        match first.filter(Ipv4Addr::is_loopback) {
            Some(loopback) => (host.into(), loopback),
            None if on_loopback && self.host.is_none() => ("localhost".into(), Ipv4Addr::LOCALHOST),
            None => (host.into(), Ipv4Addr::LOCALHOST),
        }
    }
}
