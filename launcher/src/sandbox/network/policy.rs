//! What a workload may reach, and what may reach it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use donjon_protocol::identity::{Identity, Kind};
use donjon_protocol::network::{Addresses, Cidr, Destination, Ports, Transport, is_link_local};
use minicbor::{Decode, Encode};

use super::is_offered;
use crate::{Egress, GuestNetwork};

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct NetworkPolicy {
    #[n(0)]
    listen: Vec<Ports>,
    #[n(1)]
    connect: Vec<Destination>,
    /// The operator's rules, under `donjon serve`. A dial must pass these too.
    #[n(2)]
    offered: Option<Vec<Destination>>,
    #[n(3)]
    pub(super) is_beam: bool,
    /// Set inside a VM.
    #[n(4)]
    pub(super) guest: Option<GuestNetwork>,
    /// Set for a hypervisor: the port of the host's loopback at which its guest dials the launcher.
    #[n(5)]
    pub(crate) launcher_port: Option<u16>,
}

impl NetworkPolicy {
    pub fn new(identity: &Identity, egress: &Egress) -> Self {
        let offered = match egress {
            Egress::Anywhere | Egress::FromGuest(_) => None,
            Egress::Offered { connect, .. } => Some(connect.clone()),
        };
        Self {
            listen: identity.limits.listen_rules().collect(),
            connect: identity.limits.connect_rules().collect(),
            offered,
            is_beam: identity.kind == Kind::Beam,
            guest: egress.guest_network(),
            launcher_port: None,
        }
    }

    /// The guest keeps Erlang's distribution in by itself.
    pub(crate) fn for_hypervisor(identity: &Identity, egress: &Egress) -> Self {
        Self { is_beam: false, ..Self::new(identity, egress) }
    }

    /// Whether a visitor's connection may have this address at either end. Servers such as RabbitMQ
    /// trust what seems to come from their own machine, and a VM's host can fake any address.
    pub(super) fn may_show_visitor_at(&self, address: IpAddr) -> bool {
        self.guest.is_none() || !(address.is_loopback() || address.is_unspecified())
    }

    pub(super) fn publishes(&self, transport: Transport, port: u16) -> bool {
        self.listen.iter().any(|rule| rule.contains(transport, port))
    }

    pub(super) fn allows(
        &self,
        transport: Transport,
        to: SocketAddr,
        has_address: impl Fn(&str, IpAddr) -> bool,
        is_own: impl FnOnce(IpAddr) -> bool,
    ) -> bool {
        let launcher = self.launcher_port.map(|port| (Ipv4Addr::LOCALHOST, port).into());
        if (transport, launcher) == (Transport::Tcp, Some(to)) {
            return true;
        }
        self.rules_for(to).any(|rule| rule.allows(transport, to, &has_address))
            && (self.offered.as_ref())
                .is_none_or(|offered| is_offered(offered, transport, to, &has_address, is_own))
    }

    /// Programs speak to their loopback in the clear, and a VM's host is not to hear that because a
    /// listener inside is down. So there only a rule that names the loopback leads to the host's.
    fn rules_for(&self, to: SocketAddr) -> impl Iterator<Item = &Destination> {
        let needs_naming = self.guest.is_some() && to.ip().to_canonical().is_loopback();
        self.connect.iter().filter(move |rule| match &rule.addresses {
            Addresses::Host(name) => !needs_naming || name == "localhost",
            addresses => !needs_naming || addresses.is_loopback(),
        })
    }

    /// Whether the owner's rules allow it, whatever any name stands for.
    pub(super) fn is_wanted(&self, transport: Transport, to: SocketAddr) -> bool {
        self.connect.iter().any(|rule| rule.allows(transport, to, |_, _| false))
    }

    pub(super) fn connects_anywhere(&self) -> bool {
        !self.connect.is_empty()
    }

    /// A stranger's workload is not to learn which ports the host has in use.
    pub(super) fn is_shared_host(&self) -> bool {
        self.offered.is_some()
    }

    /// The host names of the rules for these ports.
    pub(super) fn hosts(&self, is_for: impl Fn(&Ports) -> bool) -> BTreeSet<String> {
        let rules = self.connect.iter().chain(self.offered.iter().flatten());
        let names =
            rules.filter(|rule| is_for(&rule.ports)).flat_map(|rule| match &rule.addresses {
                Addresses::Host(name) => Some(name.clone()),
                _ => None,
            });
        names.collect()
    }

    pub(super) fn udp_destination_ports(&self) -> BTreeSet<u16> {
        let udp = self.connect.iter().filter(|rule| rule.ports.transport() == Transport::Udp);
        let ports: BTreeSet<_> = udp.flat_map(|rule| rule.ports.range()).collect();
        ports.into_iter().take(donjon_protocol::network::MAX_UDP_DESTINATION_PORTS).collect()
    }

    /// The line for the log when [`Self::allows`] has said no.
    pub(super) fn refusal(&self, transport: Transport, to: SocketAddr) -> String {
        let ports = Ports::one(transport, to.port());
        // Whoever has named hosts or networks for a port does not want it open to all.
        let has_rule = self.connect.iter().any(|rule| rule.ports.contains(transport, to.port()));
        let addresses = match has_rule || is_link_local(to.ip()) {
            true => Addresses::Network(Cidr::from(to.ip())),
            false => Addresses::Any,
        };
        let what = if transport == Transport::Tcp { "connect" } else { "datagram" };
        let is_operators = self.is_shared_host() && self.is_wanted(transport, to);
        let to_whom = if is_operators { "the server's operator can " } else { "" };
        let rule = Destination { addresses, ports };
        format!("{what} to {to} refused; {to_whom}add --allow-connect {rule}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(own: &str, offered: Option<&str>) -> NetworkPolicy {
        let rules = |text: &str| text.split(',').map(|rule| rule.parse().unwrap()).collect();
        NetworkPolicy {
            connect: rules(own),
            offered: offered.map(rules),
            ..NetworkPolicy::default()
        }
    }

    fn allows(policy: &NetworkPolicy, to: &str) -> bool {
        policy.allows(Transport::Tcp, to.parse().unwrap(), |_, _| true, |it| it.is_loopback())
    }

    #[test]
    fn a_link_local_address_must_be_named_by_the_owner_and_by_the_operator() {
        let (named, to) = ("169.254.7.7:80", "169.254.7.7:80");
        assert!(allows(&policy(named, None), to));
        assert!(allows(&policy(named, Some("169.254.0.0/16:80")), to));
        for wide in ["80", "0.0.0.0/0:80", "example.test:80"] {
            assert!(!allows(&policy(wide, None), to), "{wide}");
            assert!(!allows(&policy(wide, Some(named)), to), "{wide}");
            assert!(!allows(&policy(named, Some(wide)), to), "{wide}");
        }
    }

    #[test]
    fn only_a_rule_that_names_the_loopback_leads_from_a_vm_to_the_hosts() {
        let guest = Some(GuestNetwork { host_loopback: None });
        let in_a_vm = |rule| NetworkPolicy { guest, ..policy(rule, None) };
        for named in ["127.0.0.1:80", "127.0.0.0/8:80", "LocalHost:80"] {
            assert!(allows(&in_a_vm(named), "127.0.0.1:80"), "{named}");
        }
        for wide in ["80", "0.0.0.0/0:80", "[::/0]:80", "example.test:80"] {
            for to in ["127.0.0.1:80", "[::1]:80", "[::ffff:127.0.0.1]:80"] {
                assert!(!allows(&in_a_vm(wide), to), "{wide} {to}");
            }
        }
        assert!(allows(&in_a_vm("80"), "192.0.2.1:80"));
        let line = in_a_vm("80").refusal(Transport::Tcp, "127.0.0.1:80".parse().unwrap());
        assert_eq!(line, "connect to 127.0.0.1:80 refused; add --allow-connect 127.0.0.1:80");
    }

    #[test]
    fn a_refusal_names_a_rule_that_would_allow_it() {
        for (to, rule) in [
            ("10.0.0.5:5432", "5432"),
            ("10.0.0.5:443", "10.0.0.5:443"),
            ("[fe80::7]:80", "[fe80::7]:80"),
        ] {
            let line =
                policy("192.0.2.0/24:443", None).refusal(Transport::Tcp, to.parse().unwrap());
            assert_eq!(line, format!("connect to {to} refused; add --allow-connect {rule}"));
            assert!(allows(&policy(rule, None), to));
        }
    }
}
