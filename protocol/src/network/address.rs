//! The addresses that a rule of `--allow-connect` covers.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use super::BadRule;

/// Where clouds hand out a machine's credentials. The last two are not link-local by their form.
const LINK_LOCAL: [Cidr; 4] = [
    Cidr { address: IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), prefix: 16 },
    Cidr { address: IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), prefix: 10 },
    Cidr { address: IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), prefix: 128 },
    Cidr { address: IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)), prefix: 128 },
];

/// Whether this is a link-local address, which a rule reaches only by naming it.
pub fn is_link_local(address: IpAddr) -> bool {
    Cidr::from(address).is_link_local()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Addresses {
    Any,
    /// In lower case, with no final dot.
    Host(String),
    Network(Cidr),
}

impl Addresses {
    /// Whether these addresses are one host or part of the loopback, and not a wider network that
    /// happens to contain a host.
    pub fn is_specific(&self) -> bool {
        match self {
            Self::Any => false,
            Self::Host(_) => true,
            Self::Network(it) => it.prefix == width(it.address) || self.is_loopback(),
        }
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Network(it) if it.address.is_loopback())
    }

    pub(super) fn contains(
        &self,
        address: IpAddr,
        has_address: impl FnOnce(&str, IpAddr) -> bool,
    ) -> bool {
        match self {
            // Whoever answers for a name must not be able to point it at the metadata service.
            Self::Host(name) => {
                !is_link_local(address) && has_address(name, address.to_canonical())
            }
            _ => Self::Network(address.into()).is_within(self),
        }
    }

    pub(super) fn is_within(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network(own), Self::Network(other)) => {
                own.is_within(other) && own.is_link_local() == other.is_link_local()
            }
            (Self::Network(own), Self::Any) => !own.is_link_local(),
            (_, Self::Any) => true,
            _ => self == other,
        }
    }
}

impl FromStr for Addresses {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
        };
        let ends_in_number =
            name.rsplit('.').next().is_some_and(|it| it.bytes().all(|c| c.is_ascii_digit()));
        if name.len() <= 253 && name.split('.').all(is_label) && !ends_in_number {
            return Ok(Self::Host(name.to_ascii_lowercase()));
        }
        text.parse().map(Self::Network)
    }
}

/// A network, or one address. IPv4 is never held in its IPv6 form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cidr {
    address: IpAddr,
    prefix: u32,
}

impl Cidr {
    fn is_within(&self, other: &Self) -> bool {
        self.prefix >= other.prefix && masked(self.address, other.prefix) == other.address
    }

    fn is_link_local(&self) -> bool {
        LINK_LOCAL.iter().any(|network| self.is_within(network))
    }
}

fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { Ipv4Addr::BITS } else { Ipv6Addr::BITS }
}

fn masked(address: IpAddr, prefix: u32) -> IpAddr {
    match address {
        IpAddr::V4(it) => (it & Ipv4Addr::from(!u32::MAX.unbounded_shr(prefix))).into(),
        IpAddr::V6(it) => (it & Ipv6Addr::from(!u128::MAX.unbounded_shr(prefix))).into(),
    }
}

impl From<IpAddr> for Cidr {
    fn from(address: IpAddr) -> Self {
        let address = address.to_canonical();
        Self { address, prefix: width(address) }
    }
}

/// The prefix of IPv6 may stand inside the brackets or after them.
impl FromStr for Cidr {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let bare = match bracketed {
            Some((inside, after)) if after.is_empty() || after.starts_with('/') => {
                [inside, after].concat()
            }
            _ => text.into(),
        };
        let (address, prefix) = bare.split_once('/').unzip();
        let written: IpAddr = address.unwrap_or(&bare).parse().map_err(|_| BadRule::Address)?;
        if written.is_ipv6() != bracketed.is_some() {
            return Err(BadRule::Address);
        }
        let address = written.to_canonical();
        let prefix = prefix.map_or(Some(width(written)), |prefix| prefix.parse().ok());
        let prefix = prefix.and_then(|it| it.checked_sub(width(written) - width(address)));
        let prefix = prefix.filter(|it| *it <= width(address)).ok_or(BadRule::Prefix)?;
        let network = Self { address: masked(address, prefix), prefix };
        if network.address == address { Ok(network) } else { Err(BadRule::HostBits(network)) }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, prefix } = *self;
        let (open, close) = if address.is_ipv6() { ("[", "]") } else { ("", "") };
        match prefix == width(address) {
            true => write!(f, "{open}{address}{close}"),
            false => write!(f, "{open}{address}/{prefix}{close}"),
        }
    }
}
