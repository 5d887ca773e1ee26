//! Has the launcher keep a port of the host's open for as long as the same port is open here.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use donjon_launcher::readable;
use donjon_platforms::LauncherLink;
use donjon_protocol::control::Ask;
use donjon_protocol::network::Transport;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::net::{self, sockopt};

/// What each socket is published as, by the watch on it.
type Watches = BTreeMap<i32, (Transport, SocketAddr)>;

pub struct PublishedPorts {
    launcher: Arc<LauncherLink>,
    /// Where the hypervisor delivers all visitors.
    own_address: Ipv4Addr,
    /// An inotify instance, which tells when a socket is closed without holding it open.
    closings: OwnedFd,
    watches: Mutex<Watches>,
}

impl PublishedPorts {
    pub fn start(launcher: Arc<LauncherLink>, own_address: Ipv4Addr) -> io::Result<Arc<Self>> {
        let closings = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let ports = Arc::new(Self { launcher, own_address, closings, watches: Mutex::default() });
        let ours = ports.clone();
        let follow = move || {
            loop {
                readable([ours.closings.as_fd()], None);
                ours.unpublish_closed(&mut ours.watches.lock());
            }
        };
        donjon_launcher::spawn("ports", follow).map_err(io::Error::other)?;
        Ok(ports)
    }

    /// `address` is the host's. QEMU forwards only IPv4, so a socket of IPv6 alone gets no visitor.
    pub fn bind(
        &self,
        socket: BorrowedFd,
        transport: Transport,
        address: SocketAddr,
    ) -> io::Result<()> {
        let (inside, outside) = match address.ip() {
            IpAddr::V4(ip) if !ip.is_unspecified() && ip != self.own_address => {
                (self.own_address.into(), ip)
            }
            ip @ IpAddr::V6(_) if !ip.is_unspecified() || sockopt::ipv6_v6only(socket)? => {
                return Ok(net::bind(socket, &address)?);
            }
            ip => (ip, Ipv4Addr::UNSPECIFIED),
        };
        net::bind(socket, &SocketAddr::new(inside, address.port()))?;

        let port = (transport, SocketAddr::from((outside, address.port())));
        let mut watches = self.watches.lock();
        self.unpublish_closed(&mut watches);
        let path = format!("/proc/self/fd/{}", socket.as_raw_fd());
        let flags = WatchFlags::CLOSE_WRITE | WatchFlags::ONESHOT;
        let watch = inotify::add_watch(&self.closings, path, flags)?;
        if !watches.values().any(|it| *it == port) {
            self.launcher.ask(&Ask::Publish(port.0, port.1))?;
        }
        watches.insert(watch, port);
        Ok(())
    }

    fn unpublish_closed(&self, watches: &mut Watches) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.closings, &mut buffer);
        while let Ok(event) = events.next() {
            if let Some(port) = watches.remove(&event.wd())
                && !watches.values().any(|it| *it == port)
            {
                // A port that stays open on the host leads to nothing.
                let _ = self.launcher.ask(&Ask::Unpublish(port.0, port.1));
            }
        }
    }
}
