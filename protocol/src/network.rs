//! The rules of `--allow-listen` and `--allow-connect`. They are stored as they are written.

mod address;
mod limits;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use minicbor::{Decode, Encode};

pub use self::address::{Addresses, Cidr, is_link_local};

/// The most rules that each option takes, not counting single TCP ports at any address.
pub const MAX_RULES: usize = 256;
/// This is limited because the sandbox opens sockets at its start for each UDP port that may be
/// sent to.
pub const MAX_UDP_DESTINATION_PORTS: usize = 256;
/// An enclave of one process lists each port of its ranges in its identity, up to this many.
pub const MAX_EXPANDED_PORTS: usize = 4096;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRule {
    #[error("a port is a number from 1 to 65535")]
    Port,
    #[error("a range begins with its lowest port, as in 8000-8999")]
    Range,
    #[error("a port may be followed by /udp or /tcp")]
    Transport,
    #[error("only a port is named here, since the workload chooses the address to listen on")]
    AddressToListenOn,
    #[error("write a host name, an address or a network, with IPv6 in brackets: [fd00::/8]:5432")]
    Address,
    #[error("a prefix has up to 32 bits, or 128 for IPv6")]
    Prefix,
    #[error("the address has bits beyond its prefix; the network is {0}")]
    HostBits(Cidr),
    #[error("each option takes at most {MAX_RULES} rules beside single TCP ports")]
    TooMany,
    #[error("--allow-connect takes at most {MAX_UDP_DESTINATION_PORTS} UDP ports")]
    TooManyUdpPorts,
    #[error(
        "{0} needs a beam, container, lua or native enclave on the platform process or vm; others \
         take only TCP ports with no address, and ranges of up to {MAX_EXPANDED_PORTS} ports in all"
    )]
    NeedsSandbox(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Transport {
    #[n(0)]
    Tcp,
    #[n(1)]
    Udp,
}

/// `PORT[-PORT][/udp]`
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    transport: Transport,
    first: u16,
    last: u16,
}

impl Ports {
    pub fn one(transport: Transport, port: u16) -> Self {
        Self { transport, first: port, last: port }
    }

    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub fn range(&self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    pub fn contains(&self, transport: Transport, port: u16) -> bool {
        self.transport == transport && self.range().contains(&port)
    }

    /// The ports that both have.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last.min(other.last));
        let overlaps = self.transport == other.transport && first <= last;
        overlaps.then_some(Self { first, last, ..*self })
    }

    /// Whether each of these ports is in one of `others`.
    pub fn is_within(&self, others: impl IntoIterator<Item = Self>) -> bool {
        let shared: BTreeSet<_> = others.into_iter().flat_map(|it| self.overlap(&it)).collect();
        let next = shared.iter().try_fold(u32::from(self.first), |next, it| {
            (u32::from(it.first) <= next).then(|| next.max(u32::from(it.last) + 1))
        });
        next.is_some_and(|next| next > self.last.into())
    }

    fn single_tcp(&self) -> Option<u16> {
        (self.transport == Transport::Tcp && self.first == self.last).then_some(self.first)
    }
}

impl FromStr for Ports {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        if text.contains(':') {
            return Err(BadRule::AddressToListenOn);
        }
        let (range, transport) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let port = |text: &str| text.trim().parse().ok().filter(|it| *it > 0).ok_or(BadRule::Port);
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (port(first)?, port(last)?);
        let transport = match transport.to_ascii_lowercase().as_str() {
            "tcp" => Transport::Tcp,
            "udp" => Transport::Udp,
            _ => return Err(BadRule::Transport),
        };
        if first <= last { Ok(Self { transport, first, last }) } else { Err(BadRule::Range) }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.first != self.last {
            write!(f, "-{}", self.last)?;
        }
        f.write_str(if self.transport == Transport::Udp { "/udp" } else { "" })
    }
}

/// `[HOST:|CIDR:]PORT[-PORT][/udp]`
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub addresses: Addresses,
    pub ports: Ports,
}

impl Destination {
    /// `has_address` says whether a host name stands for an address.
    pub fn allows(
        &self,
        transport: Transport,
        to: SocketAddr,
        has_address: impl FnOnce(&str, IpAddr) -> bool,
    ) -> bool {
        self.ports.contains(transport, to.port()) && self.addresses.contains(to.ip(), has_address)
    }

    /// Whether `others` allow all that this rule allows, whichever addresses the host names resolve
    /// to.
    pub fn is_within(&self, others: &[Self]) -> bool {
        let wider = others.iter().filter(|other| self.addresses.is_within(&other.addresses));
        self.ports.is_within(wider.map(|other| other.ports))
    }

    fn bare_ports(&self) -> Option<Ports> {
        (self.addresses == Addresses::Any).then_some(self.ports)
    }
}

impl From<Ports> for Destination {
    fn from(ports: Ports) -> Self {
        Self { addresses: Addresses::Any, ports }
    }
}

impl FromStr for Destination {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        match text.trim().rsplit_once(':') {
            Some((addresses, ports)) => {
                Ok(Self { addresses: addresses.parse()?, ports: ports.parse()? })
            }
            None => text.parse::<Ports>().map(Self::from),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.addresses {
            Addresses::Any => self.ports.fmt(f),
            Addresses::Host(name) => write!(f, "{name}:{}", self.ports),
            Addresses::Network(network) => write!(f, "{network}:{}", self.ports),
        }
    }
}

macro_rules! encoded_as_text {
    ($($rule:ty),*) => {$(
        impl<C> Encode<C> for $rule {
            fn encode<W: minicbor::encode::Write>(
                &self,
                e: &mut minicbor::Encoder<W>,
                _: &mut C,
            ) -> Result<(), minicbor::encode::Error<W::Error>> {
                e.str(&self.to_string())?.ok()
            }
        }

        impl<'b, C> Decode<'b, C> for $rule {
            fn decode(
                d: &mut minicbor::Decoder<'b>,
                _: &mut C,
            ) -> Result<Self, minicbor::decode::Error> {
                d.str()?.parse().map_err(minicbor::decode::Error::message)
            }
        }
    )*};
}

encoded_as_text!(Ports, Destination);

/// The rules that are more than a single TCP port.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Rules {
    #[n(0)]
    pub listen: BTreeSet<Ports>,
    #[n(1)]
    pub connect: BTreeSet<Destination>,
}
