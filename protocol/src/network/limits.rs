//! How the rules are kept in an identity. Single TCP ports have fields of their own, because they
//! are the only rules that can be enforced on an enclave of one process.

use std::collections::BTreeSet;

use super::{
    BadRule, Destination, MAX_EXPANDED_PORTS, MAX_RULES, MAX_UDP_DESTINATION_PORTS, Ports, Rules,
    Transport,
};
use crate::identity::Limits;

impl Limits {
    pub fn listen_rules(&self) -> impl Iterator<Item = Ports> {
        let single = self.listen.iter().map(|port| Ports::one(Transport::Tcp, *port));
        single.chain(self.network.iter().flat_map(|rules| rules.listen.iter().copied()))
    }

    pub fn connect_rules(&self) -> impl Iterator<Item = Destination> {
        let single = self.connect.iter().map(|port| Ports::one(Transport::Tcp, *port).into());
        single.chain(self.network.iter().flat_map(|rules| rules.connect.iter().cloned()))
    }

    pub fn set_listen_rules(&mut self, rules: impl IntoIterator<Item = Ports>) {
        let mut others: BTreeSet<_> = rules.into_iter().collect();
        self.listen = others.iter().flat_map(Ports::single_tcp).collect();
        others.retain(|rule| rule.single_tcp().is_none());
        self.change_rules(|rules| rules.listen = others);
    }

    pub fn set_connect_rules(&mut self, rules: impl IntoIterator<Item = Destination>) {
        let single = |rule: &Destination| rule.bare_ports()?.single_tcp();
        let mut others: BTreeSet<_> = rules.into_iter().collect();
        self.connect = others.iter().flat_map(single).collect();
        others.retain(|rule| single(rule).is_none());
        self.change_rules(|rules| rules.connect = others);
    }

    /// Leaves `network` out if there are only single TCP ports, so that such an identity keeps its
    /// measurement.
    fn change_rules(&mut self, change: impl FnOnce(&mut Rules)) {
        let mut rules = self.network.take().unwrap_or_default();
        change(&mut rules);
        self.network = Some(rules).filter(|rules| *rules != Rules::default());
    }

    pub fn check_rule_counts(&self) -> Result<(), BadRule> {
        let Some(Rules { listen, connect }) = &self.network else { return Ok(()) };
        if listen.len().max(connect.len()) > MAX_RULES {
            return Err(BadRule::TooMany);
        }
        let mut ports = BTreeSet::new();
        let udp = connect.iter().filter(|rule| rule.ports.transport() == Transport::Udp);
        for port in udp.flat_map(|rule| rule.ports.range()) {
            if ports.insert(port) && ports.len() > MAX_UDP_DESTINATION_PORTS {
                return Err(BadRule::TooManyUdpPorts);
            }
        }
        Ok(())
    }

    /// Writes ranges out as single TCP ports, and fails on a rule that cannot be put that way.
    pub fn reduce_to_tcp_ports(&mut self) -> Result<(), BadRule> {
        let Rules { listen, connect } = self.network.take().unwrap_or_default();
        let listen = listen.into_iter().map(Destination::from).collect();
        let mut room = MAX_EXPANDED_PORTS;
        for (way, rules, single) in
            [("listen", listen, &mut self.listen), ("connect", connect, &mut self.connect)]
        {
            for rule in rules {
                let fits =
                    |it: &Ports| it.transport() == Transport::Tcp && it.range().len() <= room;
                let Some(ports) = rule.bare_ports().filter(fits) else {
                    return Err(BadRule::NeedsSandbox(format!("--allow-{way} {rule}")));
                };
                room -= ports.range().len();
                single.extend(ports.range());
            }
        }
        Ok(())
    }
}
