//! Carries a node's connections to its cluster. The keys and the encryption stay in the core.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use donjon_core::Core;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::tls::Tls;
use parking_lot::Mutex;

const BUFFER: usize = 128 << 10;

pub struct PeerRelays(Mutex<Vec<Weak<PeerRelay>>>);

struct PeerRelay {
    core: &'static Core,
    key: PublicKey,
    peer: TcpStream,
    node: UnixStream,
    tls: Mutex<Tls>,
}

impl PeerRelays {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Returns the node's end of the connection.
    pub fn add(
        &self,
        core: &'static Core,
        key: PublicKey,
        peer: TcpStream,
        tls: Tls,
    ) -> io::Result<UnixStream> {
        let (node, theirs) = UnixStream::pair()?;
        let relay = Arc::new(PeerRelay { core, key, peer, node, tls: tls.into() });
        let mut relays = self.0.lock();
        relays.retain(|it| it.strong_count() > 0);
        relays.push(Arc::downgrade(&relay));
        for carry in [PeerRelay::inward, PeerRelay::outward] {
            let relay = relay.clone();
            let work = move || {
                let _ = carry(&relay);
                relay.hang_up();
            };
            donjon_core::spawn("donjon-relay", work).map_err(io::Error::other)?;
        }
        Ok(theirs)
    }

    pub fn keep_only(&self, members: &BTreeMap<PublicKey, String>) {
        let relays: Vec<_> = self.0.lock().iter().flat_map(Weak::upgrade).collect();
        relays.iter().filter(|it| !members.contains_key(&it.key)).for_each(|it| it.hang_up());
    }
}

impl PeerRelay {
    fn inward(&self) -> io::Result<()> {
        let (mut sealed, mut plain) = (vec![0; BUFFER], Vec::new());
        while let length @ 1.. = (&self.peer).read(&mut sealed)?
            && self.core.cluster.lists(&self.key)
        {
            let opened = self.tls.lock().open_bytes(&sealed[..length], |it| plain.extend(it));
            opened.map_err(io::Error::other)?;
            (&self.node).write_all(plain.drain(..).as_slice())?;
        }
        Ok(())
    }

    fn outward(&self) -> io::Result<()> {
        let (mut plain, mut sealed) = (vec![0; BUFFER], Vec::new());
        while let length @ 1.. = (&self.node).read(&mut plain)?
            && self.core.cluster.lists(&self.key)
        {
            self.tls.lock().seal_bytes(&plain[..length], &mut sealed);
            (&self.peer).write_all(sealed.drain(..).as_slice())?;
        }
        Ok(())
    }

    fn hang_up(&self) {
        let _ = (self.peer.shutdown(Shutdown::Both), self.node.shutdown(Shutdown::Both));
    }
}
