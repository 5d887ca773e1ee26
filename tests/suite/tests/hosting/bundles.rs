//! Bundles that a test sends through the client library, for any owner that it likes.

use std::fs::File;
use std::io::Seek;
use std::net::TcpStream;

use donjon_host::bundle::{self, Label, Tree, Trees};
use donjon_local_files::Home;
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::Stored;
use donjon_protocol::evidence::Measurement;
use donjon_protocol::identity::Identity;
use donjon_session::record::Trust;
use donjon_session::{Error, Handshake, Session};
use donjon_tests::{Machine, Platform, platform};

use crate::server::Server;

pub struct Bundle {
    pub identity: Identity,
    pub tree: Tree,
    /// Its cache holds the tree.
    pub machine: Machine,
}

impl Bundle {
    /// What `donjon pack` makes, without its name. Hardware would need a signature for each owner,
    /// so there it is simulated.
    pub fn stock() -> Self {
        let machine = Machine::default();
        // These bundles are for the jail. The target `vm` has a hostile guest.
        let platform = if platform().is_sgx() {
            Platform::Gramine.options()
        } else {
            &["--platform", "process"]
        };
        machine.donjon(&[&["pack", "beam", "--name", "x", "--out", "out"], platform].concat()).ok();
        let trees = Trees::new(&Home::at(&machine.home()).unwrap());
        let (label, tree) = bundle::read(&trees, File::open(machine.path("out")).unwrap()).unwrap();
        Self { identity: Identity { name: None, ..label.identity }, tree, machine }
    }

    fn label(&self, owner: &Secret) -> Label {
        let (owner, tree) = (owner.public_key(), self.tree.digest);
        Label::plain(Identity { owner, tree, ..self.identity.clone() })
    }

    /// Also tells whether the server asked for the files.
    pub fn launch(&self, server: &Server, owner: &Secret) -> (TcpStream, bool) {
        let (label, mut uploaded) = (self.label(owner), false);
        let file = || {
            let mut file = tempfile::tempfile().unwrap();
            bundle::write(&label, &self.tree, &file).unwrap();
            file.rewind().unwrap();
            uploaded = true;
            Ok::<_, Error>(file)
        };
        let socket = server.host_client().launch(owner, &[], &label.to_stored(), file, |_, _| {});
        (socket.unwrap(), uploaded)
    }

    /// An attested session with a fresh enclave.
    pub fn claim(&self, server: &Server, owner: &Secret) -> Session {
        let trust = Trust { simulated_host: Some(server.key.parse().unwrap()), ..Trust::default() };
        let (mut expected, identity) =
            (trust.expectation(None).unwrap(), self.label(owner).identity);
        expected.measurement = Some(Measurement::Simulated(identity.digest()));
        expected.identity = Some(identity);
        let handshake = Handshake::begin(self.launch(server, owner).0, owner).unwrap();
        handshake.verify(&expected, &Home::at(&self.machine.home()).unwrap()).unwrap()
    }
}

#[test]
fn a_bundle_is_uploaded_once() {
    let (mut server, bundle) = (Server::new(&[]), Bundle::stock());
    let [first, second] = [Secret::random(), Secret::random()];
    server.admit(first.public_key());
    server.admit(second.public_key());

    assert!(bundle.launch(&server, &first).1);
    assert!(!bundle.launch(&server, &first).1);
    assert!(!bundle.launch(&server, &second).1);
    assert_eq!(server.terminate(), Some(0));
    server.start();
    assert!(!bundle.launch(&server, &first).1);
}
