//! What must hold against a curious host, a dishonest one, a hostile workload and a lying owner.

mod confined_store;
mod impostors;
mod limits;
mod middle;
mod network;
mod pinning;
mod privacy;
mod receipts;
mod ring;
mod sandbox;
mod search;
mod tap;

use std::process::{Child, Command};

/// A process that ends with the test.
struct Background(Child);

impl Background {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
