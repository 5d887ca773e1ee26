//! Gives the VM an address. All of this comes from the host, and is trusted for nothing.

pub mod dhcp;
pub(crate) mod sending;

use std::fs;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use donjon_launcher::readable;
use donjon_launcher::sandbox::network::{LOOPBACK, Netlink};
use donjon_protocol::crypto::random;
use rustix::fd::AsFd;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use self::dhcp::{DhcpClient, Lease, ServerMessage};
use crate::failure::{BAD_KERNEL, BAD_LEASE, Because, BootFailure, NO_INTERFACE, NO_LEASE};
use crate::{attribute, names_in, poll_for};

const PATIENCE: Duration = Duration::from_secs(60);
const RESEND_AFTER: Duration = Duration::from_secs(1);
const SHORTEST_RENEWAL: Duration = Duration::from_secs(30);

struct NetworkCard {
    index: u32,
    hardware_address: [u8; 6],
}

/// Returns with the first lease, and goes on renewing it.
pub(crate) fn configure() -> Result<Lease, BootFailure> {
    let card = poll_for(PATIENCE / 4, NetworkCard::first).ok_or(NO_INTERFACE)?;
    let netlink = Netlink::open().because(BAD_KERNEL)?;
    netlink.bring_up(LOOPBACK).and(netlink.bring_up(card.index)).because(BAD_KERNEL)?;
    // Until there is a lease, this gives broadcasts a way out.
    netlink.add_default_route(Ipv4Addr::UNSPECIFIED.into(), card.index).because(BAD_KERNEL)?;
    let first = card.lease(None).because(NO_LEASE)?;
    card.apply(&netlink, &first).because(BAD_LEASE)?;

    let mut lease = first.clone();
    let renew = move || {
        loop {
            std::thread::sleep(SHORTEST_RENEWAL.max(lease.duration / 2));
            let renewed = card.lease(Some(lease.address));
            match renewed.and_then(|it| card.apply(&netlink, &it).map(|()| it)) {
                Ok(renewed) => lease = renewed,
                // The address is kept, since no other is to be had.
                Err(_) => lease.duration /= 2,
            }
        }
    };
    donjon_launcher::spawn("dhcp", renew).map_err(|_| BAD_KERNEL)?;
    Ok(first)
}

impl NetworkCard {
    fn first() -> Option<Self> {
        let name = names_in("/sys/class/net").into_iter().find(|name| name != "lo")?;
        let read = |file| attribute(format!("/sys/class/net/{name}/{file}"));
        let address = read("address");
        let octets = address.split(':').flat_map(|it| u8::from_str_radix(it, 16));
        let hardware_address = Vec::from_iter(octets).try_into().ok()?;
        Some(Self { index: read("ifindex").parse().ok()?, hardware_address })
    }

    fn lease(&self, wanted: Option<Ipv4Addr>) -> io::Result<Lease> {
        let sender = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, dhcp::CLIENT_PORT))?;
        sender.set_broadcast(true)?;
        // A server may answer to the address that it offers, which no UDP socket has yet.
        let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC);
        let receiver = net::socket_with(AddressFamily::PACKET, kind, flags, Some(net::eth::IP))?;

        let client = DhcpClient { hardware_address: self.hardware_address, transaction: random() };
        let (deadline, mut message) = (Instant::now() + PATIENCE, client.discover(wanted));
        while Instant::now() < deadline {
            // It fails while the link is still coming up.
            let _ = sender.send_to(&message, (Ipv4Addr::BROADCAST, dhcp::SERVER_PORT));
            message = match await_answer(&receiver, &client) {
                Some(ServerMessage::Offer(offer)) => client.request(&offer),
                Some(ServerMessage::Acknowledgement(lease)) => return Ok(lease),
                None => client.discover(wanted),
            };
        }
        Err(Errno::TIMEDOUT.into())
    }

    fn apply(&self, netlink: &Netlink, lease: &Lease) -> io::Result<()> {
        lease.mtu.map_or(Ok(()), |mtu| netlink.set_mtu(self.index, mtu.into()))?;
        match netlink.add_address(self.index, lease.address.into(), lease.prefix) {
            Err(Errno::EXIST) => {}
            added => added?,
        }
        netlink.set_gateway(self.index, lease.router.into())?;
        let servers = lease.name_servers.iter().map(|it| format!("nameserver {it}\n"));
        fs::write("/etc/resolv.conf.new", servers.collect::<String>())?;
        fs::rename("/etc/resolv.conf.new", "/etc/resolv.conf")
    }
}

fn await_answer(receiver: &OwnedFd, client: &DhcpClient) -> Option<ServerMessage> {
    let (deadline, mut packet) = (Instant::now() + RESEND_AFTER, [0; 2048]);
    loop {
        readable([receiver.as_fd()], Some(deadline.checked_duration_since(Instant::now())?));
        if let Ok((length, _)) = net::recv(receiver, &mut packet, RecvFlags::DONTWAIT)
            && let Some(answer) = client.read(&packet[..length])
        {
            return Some(answer);
        }
    }
}
