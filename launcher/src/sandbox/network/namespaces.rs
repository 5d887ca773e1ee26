//! The workload's network namespace and the gateway's, and the wire between them.
//!
//! Each sends what is not for itself down the wire, and takes all that arrives as its own. So either
//! side can use any address, and a workload that listens on a port and dials the same port of
//! another machine does not meet itself.

use std::cell::Cell;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};

use libc::{RT_TABLE_LOCAL, RT_TABLE_MAIN};
use rustix::io::Errno;
use rustix::thread::LinkNameSpaceType;

use super::netlink::{Interface, LOOPBACK, Netlink, Selector};
use super::sockets::{ANY_IPV4, ANY_IPV6, loopback};
use super::sys;
use crate::{Error, Result, Step};

/// The name server of a bundle's `/etc/resolv.conf`.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(100, 127, 255, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireSide {
    Workload,
    Gateway,
}

impl WireSide {
    /// Where the proxy socket lies for traffic between these addresses.
    pub fn between(one: IpAddr, other: IpAddr) -> Self {
        if one.is_loopback() || other.is_loopback() { Self::Workload } else { Self::Gateway }
    }

    /// Its own address on the wire, in the family of `like`.
    pub fn address(self, like: IpAddr) -> IpAddr {
        let number = if self == Self::Gateway { 1 } else { 2 };
        match like {
            IpAddr::V4(_) => Ipv4Addr::from(GATEWAY.to_bits() + u32::from(number) - 1).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0xfd64, 0x6f6e, 0x6a6f, 0, 0, 0, 0, number).into(),
        }
    }

    pub fn has(self, address: IpAddr) -> bool {
        self.address(address) == address
    }

    /// The two ends have different indexes, because the kernel then starts the wire at once and not
    /// up to a second later.
    pub fn interface(self) -> Interface {
        match self {
            Self::Workload => Interface { index: 2, name: "eth0" },
            Self::Gateway => Interface { index: 3, name: "wire" },
        }
    }
}

/// This belongs to one thread, and moves that thread between the two namespaces. The thread cannot
/// return to the host's namespace.
pub struct Namespaces {
    workload: OwnedFd,
    gateway: OwnedFd,
    current: Cell<WireSide>,
    has_ipv6: bool,
}

impl Namespaces {
    pub fn make(workload: OwnedFd) -> Result<Self> {
        sys::unshare_network().step("make the gateway's network namespace")?;
        let gateway =
            File::open("/proc/thread-self/ns/net").step("open the gateway's namespace")?;
        let (gateway, current) = (gateway.into(), WireSide::Gateway.into());
        let mut namespaces = Self { workload, gateway, current, has_ipv6: false };
        let open = |side| {
            let netlink =
                namespaces.enter(side).inspect(|()| tune()).and_then(|()| Netlink::open());
            netlink
                .map(|it| (side, it))
                .step("open a netlink socket (a unit must allow AF_NETLINK)")
        };
        let sides = [open(WireSide::Gateway)?, open(WireSide::Workload)?];
        let (own, peer) = (WireSide::Gateway.interface(), WireSide::Workload.interface());
        match sides[0].1.add_veth(&own, &peer, namespaces.workload.as_fd()) {
            Err(Errno::OPNOTSUPP) => {
                let advice = "this kernel has no veth devices, which a workload's network needs; \
                              try `modprobe veth`";
                return Err(Error::Unusable(advice.into()));
            }
            added => added.step("add the workload's network interface")?,
        }
        for (side, netlink) in &sides {
            let wire = side.interface().index;
            let _ = netlink.omit_link_local_address(wire);
            netlink.bring_up(LOOPBACK).and(netlink.bring_up(wire)).step("start the network")?;
        }
        let route = |like| sides.iter().try_for_each(|(side, netlink)| route(netlink, *side, like));
        route(ANY_IPV4).step("set the workload's routes")?;
        namespaces.has_ipv6 = route(ANY_IPV6).is_ok();
        Ok(namespaces)
    }

    /// Sockets that this thread makes from now on lie there.
    pub fn enter(&self, side: WireSide) -> rustix::io::Result<()> {
        if self.current.get() != side {
            let namespace = if side == WireSide::Workload { &self.workload } else { &self.gateway };
            let kind = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(namespace.as_fd(), kind)?;
            self.current.set(side);
        }
        Ok(())
    }

    /// The wildcard address of each family that works here.
    pub fn families(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [ANY_IPV4].into_iter().chain(self.has_ipv6.then_some(ANY_IPV6))
    }
}

/// The network works without these, as it must where `/proc/sys` is read-only.
fn tune() {
    for (setting, value) in [
        // Refused datagrams are counted by ICMP's errors, so none of those is to be left out.
        ("ipv4/icmp_ratemask", "0"),
        ("ipv6/icmp/ratemask", "\n"),
        // The closed connections of many visitors would come to hold every port of the loopback.
        ("ipv4/tcp_max_tw_buckets", "4096"),
    ] {
        let _ = fs::write(format!("/proc/sys/net/{setting}"), value);
    }
}

fn route(netlink: &Netlink, side: WireSide, like: IpAddr) -> rustix::io::Result<()> {
    let (own, wire) = (side.address(like), side.interface().index);
    let (width, loopback_prefix) = if like.is_ipv4() { (32, 8) } else { (128, 128) };
    netlink.add_address(wire, own, width - 2)?;
    netlink.add_default_route(like, wire)?;
    let rules = [
        (Selector::To(loopback(like), loopback_prefix), RT_TABLE_LOCAL),
        (Selector::From(loopback(like), loopback_prefix), RT_TABLE_LOCAL),
        (Selector::To(own, width), RT_TABLE_LOCAL),
        (Selector::Outgoing, RT_TABLE_MAIN),
        (Selector::All, RT_TABLE_LOCAL),
    ];
    netlink.replace_first_rule(like, &rules)?;
    // A packet for a link-local address matches only a route of the interface that it came by.
    netlink.add_local_route(like, wire)
}
