//! The few requests of rtnetlink(7) that lay out the network of a sandbox or a VM.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const LOOPBACK: u32 = 1;
const HEADER: usize = size_of::<libc::nlmsghdr>();
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// It acts on the namespace that it was opened in.
pub struct Netlink(OwnedFd);

/// Which packets a routing rule is for.
pub enum Selector {
    All,
    From(IpAddr, u8),
    To(IpAddr, u8),
    /// Those that are sent, as against those that arrive.
    Outgoing,
}

pub struct Interface {
    pub index: u32,
    pub name: &'static str,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .map(Self)
    }

    /// Both ends have one hardware address, since without ARP each sends to its own.
    pub fn add_veth(
        &self,
        own: &Interface,
        peer: &Interface,
        peer_netns: BorrowedFd,
    ) -> Result<()> {
        const VETH_INFO_PEER: u16 = 1;
        const LARGEST_MTU: u32 = 65535;
        let end = |interface: &Interface| {
            [
                link(interface.index, libc::IFF_NOARP),
                attribute(libc::IFLA_IFNAME, format!("{}\0", interface.name)),
                attribute(libc::IFLA_ADDRESS, [2, 0, 0, 0, 0, 1]),
                attribute(libc::IFLA_MTU, LARGEST_MTU.to_ne_bytes()),
                attribute(libc::IFLA_NUM_TX_QUEUES, 1u32.to_ne_bytes()),
                attribute(libc::IFLA_NUM_RX_QUEUES, 1u32.to_ne_bytes()),
            ]
            .concat()
        };
        let place = attribute(libc::IFLA_NET_NS_FD, peer_netns.as_raw_fd().to_ne_bytes());
        let peer = attribute(VETH_INFO_PEER, [end(peer), place].concat());
        let kind = [attribute(libc::IFLA_INFO_KIND, "veth"), attribute(libc::IFLA_INFO_DATA, peer)];
        let kind = attribute(libc::IFLA_LINKINFO, kind.concat());
        self.request(libc::RTM_NEWLINK, CREATE, &[end(own), kind])
    }

    /// With no address of that kind, an interface does not look for routers either.
    pub fn omit_link_local_address(&self, index: u32) -> Result<()> {
        const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
        const NONE: u8 = 1;
        let ipv6 = attribute(libc::AF_INET6 as u16, attribute(IFLA_INET6_ADDR_GEN_MODE, [NONE]));
        self.request(libc::RTM_SETLINK, 0, &[link(index, 0), attribute(libc::IFLA_AF_SPEC, ipv6)])
    }

    pub fn bring_up(&self, index: u32) -> Result<()> {
        self.request(libc::RTM_SETLINK, 0, &[link(index, libc::IFF_UP)])
    }

    pub fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> Result<()> {
        let header = [family(address), prefix, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let header = [header, index.to_ne_bytes()].concat();
        self.request(
            libc::RTM_NEWADDR,
            CREATE,
            &[header, attribute(libc::IFA_LOCAL, octets(address))],
        )
    }

    pub fn set_mtu(&self, index: u32, mtu: u32) -> Result<()> {
        let mtu = attribute(libc::IFLA_MTU, mtu.to_ne_bytes());
        self.request(libc::RTM_SETLINK, 0, &[link(index, 0), mtu])
    }

    /// Makes `gateway` the default route. It need not lie in a network of the interface's.
    pub fn set_gateway(&self, index: u32, gateway: IpAddr) -> Result<()> {
        const ON_LINK: u32 = 4;
        let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_UNIVERSE);
        let header = [family(gateway), 0, 0, 0, table, libc::RTPROT_BOOT, scope, libc::RTN_UNICAST];
        let route = [
            [&header[..], &ON_LINK.to_ne_bytes()].concat(),
            attribute(libc::RTA_OIF, index.to_ne_bytes()),
            attribute(libc::RTA_GATEWAY, octets(gateway)),
        ];
        self.request(libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &route)
    }

    /// In the main table, for the family of `like`.
    pub fn add_default_route(&self, like: IpAddr, index: u32) -> Result<()> {
        self.add_route(like, libc::RT_TABLE_MAIN, libc::RT_SCOPE_LINK, libc::RTN_UNICAST, index)
    }

    /// Has the local table take every address of the family of `like` for one of this namespace.
    pub fn add_local_route(&self, like: IpAddr, index: u32) -> Result<()> {
        self.add_route(like, libc::RT_TABLE_LOCAL, libc::RT_SCOPE_HOST, libc::RTN_LOCAL, index)
    }

    fn add_route(&self, like: IpAddr, table: u8, scope: u8, kind: u8, index: u32) -> Result<()> {
        let header = vec![family(like), 0, 0, 0, table, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0];
        self.request(
            libc::RTM_NEWROUTE,
            CREATE,
            &[header, attribute(libc::RTA_OIF, index.to_ne_bytes())],
        )
    }

    /// Puts these selectors and their tables in place of the first rule, "look in the local table".
    pub fn replace_first_rule(&self, like: IpAddr, rules: &[(Selector, u8)]) -> Result<()> {
        const FRA_DST: u16 = 1;
        const FRA_SRC: u16 = 2;
        const FRA_IIFNAME: u16 = 3;
        const FRA_PRIORITY: u16 = 6;
        const TO_TABLE: u8 = 1;
        let rule = |priority: u32, selector: &Selector, table: u8| {
            let (to, from, selector) = match *selector {
                Selector::All => (0, 0, Vec::new()),
                Selector::From(address, prefix) => (0, prefix, attribute(FRA_SRC, octets(address))),
                Selector::To(address, prefix) => (prefix, 0, attribute(FRA_DST, octets(address))),
                Selector::Outgoing => (0, 0, attribute(FRA_IIFNAME, "lo\0")),
            };
            let header = vec![family(like), to, from, 0, table, 0, 0, TO_TABLE, 0, 0, 0, 0];
            [header, attribute(FRA_PRIORITY, priority.to_ne_bytes()), selector]
        };
        for (priority, (selector, table)) in (1..).zip(rules) {
            self.request(libc::RTM_NEWRULE, CREATE, &rule(priority, selector, *table))?;
        }
        self.request(libc::RTM_DELRULE, 0, &rule(0, &Selector::All, libc::RT_TABLE_LOCAL))
    }

    /// Whether a packet to this address would be delivered to this machine, judging by its route.
    /// It is false for an address with no route.
    pub fn is_delivered_here(&self, address: IpAddr) -> Result<bool> {
        let mut header = vec![0; 12];
        (header[0], header[1]) = (family(address), octets(address).len() as u8 * 8);
        let body = [header, attribute(libc::RTA_DST, octets(address))];
        let answer: [u8; HEADER + 8] = self.exchange(libc::RTM_GETROUTE, 0, &body)?;
        match u16::from_ne_bytes([answer[4], answer[5]]) {
            libc::RTM_NEWROUTE => Ok(answer[HEADER + 7] != libc::RTN_UNICAST),
            _ => match outcome(&answer) {
                Err(Errno::NETUNREACH | Errno::HOSTUNREACH) => Ok(false),
                other => Err(other.err().unwrap_or(Errno::PROTO)),
            },
        }
    }

    fn request(&self, kind: u16, flags: i32, body: &[Vec<u8>]) -> Result<()> {
        outcome(&self.exchange(kind, flags | libc::NLM_F_ACK, body)?)
    }

    /// Gives the start of the answer.
    fn exchange(&self, kind: u16, flags: i32, body: &[Vec<u8>]) -> Result<[u8; HEADER + 8]> {
        let (body, flags) = (body.concat(), (flags | libc::NLM_F_REQUEST) as u16);
        let length = ((HEADER + body.len()) as u32).to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        net::send(&self.0, &message.concat(), SendFlags::empty())?;
        let mut answer = [0; HEADER + 8];
        net::recv(&self.0, &mut answer, RecvFlags::empty()).map(|_| answer)
    }
}

/// The result in an answer that is a `struct nlmsgerr`.
fn outcome(answer: &[u8; HEADER + 8]) -> Result<()> {
    let [.., a, b, c, d, _, _, _, _] = *answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}

/// `struct ifinfomsg`, which sets these flags and leaves the others.
fn link(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let length = 4 + value.as_ref().len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

fn family(address: IpAddr) -> u8 {
    super::sockets::family(address).as_raw() as u8
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
