//! What the operator of `donjon serve` lets strangers' enclaves connect to.

use std::net::{IpAddr, SocketAddr};

use donjon_protocol::network::{Destination, Transport};
use parking_lot::Mutex;

use super::netlink::Netlink;

/// The routes of the namespace that this was opened in.
pub struct Routes(Mutex<Netlink>);

impl Routes {
    pub fn open() -> rustix::io::Result<Self> {
        Netlink::open().map(|netlink| Self(netlink.into()))
    }

    /// Whether a packet for this address may be delivered to this machine itself.
    pub fn is_own(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        address.is_loopback()
            || address.is_unspecified()
            || self.0.lock().is_delivered_here(address).unwrap_or(true)
    }
}

/// Whether the operator's rules allow this destination. Services on the server may trust
/// connections from their own machine, so the server's own addresses are reached only by a rule
/// that names them.
pub fn is_offered(
    rules: &[Destination],
    transport: Transport,
    to: SocketAddr,
    has_address: impl Fn(&str, IpAddr) -> bool,
    is_own: impl FnOnce(IpAddr) -> bool,
) -> bool {
    let covering = rules.iter().filter(|rule| rule.allows(transport, to, &has_address));
    let is_named = covering.map(|rule| rule.addresses.is_specific()).max();
    is_named.is_some_and(|is_named| is_named || !is_own(to.ip()))
}
