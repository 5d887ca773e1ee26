//! What a tls enclave is given, what it tells its owner, and what it proves to a visitor.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::crypto::{Digest, Secret};
use crate::encoding::{Bytes, Stored};
use crate::evidence::{Attestation, Binding};
use crate::identity::Limits;
use crate::text::Escaped;

/// The name of the only file in a deployment. Since the name never changes, each deployment
/// replaces the one before.
pub const CONFIGURATION_FILE: &str = "sites";
/// A visitor who offers this protocol is sent a [`SiteProof`], and reaches no back end.
pub const PROOF_PROTOCOL: &[u8] = b"donjon-proof/1";
pub const PROOF_EXPORTER_LABEL: &[u8] = b"EXPORTER-Channel-Binding";
pub const MAX_PROOF: usize = 256 << 10;

/// The owner's file, with every file that it names read in. Certificates and CRLs are DER.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Configuration {
    #[n(0)]
    pub listen: Vec<SocketAddr>,
    #[n(1)]
    pub sites: Vec<Site>,
    #[n(2)]
    pub tunnels: Vec<Tunnel>,
    /// If set, a client that names none of the sites is refused. Otherwise it gets the first site.
    #[n(3)]
    pub strict_names: bool,
    #[n(4)]
    pub timeouts: Timeouts,
    /// `None` is as many as the enclave's memory and descriptors allow.
    #[n(5)]
    pub max_connections: Option<u32>,
    #[n(6)]
    pub ticket_rotation: Duration,
}

impl Stored for Configuration {
    const FORMAT: &'static str = "tls configuration";
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Timeouts {
    #[n(0)]
    pub handshake: Duration,
    #[n(1)]
    pub connect: Duration,
    /// How long a connection may go without a byte in either direction.
    #[n(2)]
    pub idle: Duration,
    /// How long open connections may go on once the enclave is told to stop.
    #[n(3)]
    pub drain: Duration,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Site {
    /// In lower case. A leading `*` stands for one label.
    #[n(0)]
    pub names: Vec<String>,
    #[n(1)]
    pub credentials: Vec<Credential>,
    #[n(2)]
    pub alpn: Vec<String>,
    #[n(3)]
    pub clients: Option<Clients>,
    #[n(4)]
    pub backend: Backend,
    /// If set, the connection to the back end uses TLS, and the back end must show exactly this
    /// certificate.
    #[n(5)]
    pub backend_certificate: Option<Bytes>,
    #[n(6)]
    pub proxy_protocol: bool,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Credential {
    /// A label in the enclave's key store.
    #[n(0)]
    pub key: String,
    /// Leaf first. If it is empty, the chain that is stored with the key is used.
    #[n(1)]
    pub chain: Vec<Bytes>,
    /// The file that the chain came from, for messages.
    #[n(2)]
    pub source: String,
}

/// Whose client certificates a site accepts.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Clients {
    #[n(0)]
    pub authorities: Vec<Bytes>,
    #[n(1)]
    pub revocations: Vec<Bytes>,
    #[n(2)]
    pub required: bool,
}

/// Takes plain connections from the enclave's own machine, and forwards them in TLS.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Tunnel {
    #[n(0)]
    pub listen: SocketAddr,
    #[n(1)]
    pub connect: SocketAddr,
    #[n(2)]
    pub server_name: String,
    #[n(3)]
    pub server: ServerTrust,
    #[n(4)]
    pub credential: Option<Credential>,
    #[n(5)]
    pub alpn: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum ServerTrust {
    #[n(0)]
    Authorities(#[n(0)] Vec<Bytes>),
    #[n(1)]
    Pinned(#[n(0)] Bytes),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Backend {
    #[n(0)]
    Tcp(#[n(0)] SocketAddr),
    /// A path on the host.
    #[n(1)]
    Unix(#[n(0)] String),
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", Escaped(path)),
        }
    }
}

/// Ports and sockets, as an enclave's measured limits name them.
#[derive(Debug, Default, PartialEq)]
pub struct Reach {
    pub listen: BTreeSet<u16>,
    pub connect: BTreeSet<u16>,
    pub sockets: BTreeSet<String>,
}

impl Reach {
    /// If `limits` lack any of these ports and sockets, gives the command-line options that would
    /// allow them together with those that `limits` already allow.
    pub fn missing_from(&self, limits: &Limits) -> Option<String> {
        let ports =
            [("listen", &self.listen, &limits.listen), ("connect", &self.connect, &limits.connect)];
        let mut options = Vec::new();
        for (way, needed, held) in ports.iter().filter(|(_, needed, held)| !needed.is_subset(held))
        {
            let all: Vec<_> = needed.union(held).map(u16::to_string).collect();
            options.push(format!("--allow-{way} {}", all.join(",")));
        }
        if !self.sockets.is_subset(&limits.sockets) {
            let all = self.sockets.union(&limits.sockets);
            options.extend(all.map(|path| format!("--allow-socket {}", Escaped(path))));
        }
        Some(options.join(" ")).filter(|text| !text.is_empty())
    }
}

impl Configuration {
    pub fn uses_key(&self, label: &str) -> bool {
        let of_sites = self.sites.iter().flat_map(|site| &site.credentials);
        let of_tunnels = self.tunnels.iter().flat_map(|tunnel| &tunnel.credential);
        of_sites.chain(of_tunnels).any(|credential| credential.key == label)
    }

    pub fn reach(&self) -> Reach {
        let mut reach = Reach::default();
        reach.listen.extend(self.listen.iter().map(SocketAddr::port));
        for site in &self.sites {
            match &site.backend {
                Backend::Tcp(address) => reach.connect.insert(address.port()),
                Backend::Unix(path) => reach.sockets.insert(path.clone()),
            };
        }
        for tunnel in &self.tunnels {
            reach.listen.insert(tunnel.listen.port());
            reach.connect.insert(tunnel.connect.port());
        }
        reach
    }
}

/// What the owner may ask a tls enclave.
#[derive(Debug, Encode, Decode)]
pub enum SitesCommand {
    /// Is answered by [`Metrics`].
    #[n(0)]
    Metrics,
    /// Checks a configuration as a deploy would, except for its ports and sockets. It changes
    /// nothing.
    #[n(1)]
    Check(#[n(0)] Configuration),
    /// Is answered by why the configuration is not being served, as an `Option<Fault>`.
    #[n(2)]
    StartFailure,
    /// Gives replicas the same ticket keys. `seed` is random, and nobody may keep it.
    #[n(3)]
    SeedTickets {
        #[n(0)]
        seed: Secret,
        /// If this differs from the membership that was last sent, the tickets issued so far stop
        /// working.
        #[n(1)]
        membership: Digest,
    },
}

/// Names and values. Those that end in `_total` count from the enclave's start.
pub type Metrics = Vec<(String, u64)>;

/// A site's proof that this connection ends in an enclave that holds the site's keys.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SiteProof {
    #[n(0)]
    pub attestation: Attestation,
    #[n(1)]
    pub keys: Vec<SiteKey>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct SiteKey {
    /// A SubjectPublicKeyInfo.
    #[n(0)]
    pub public: Bytes,
    /// A key that was not generated inside was imported, so a copy of it may exist elsewhere.
    #[n(1)]
    pub generated_inside: bool,
}

/// What a proof's evidence is bound to. The label keeps this binding apart from the binding of any
/// session.
pub fn proof_binding(exporter: &Binding, keys: &[SiteKey]) -> Binding {
    Binding(Digest::labelled("donjon site proof 1", &(exporter, keys)).0)
}
