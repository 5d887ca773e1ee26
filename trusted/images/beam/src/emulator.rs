//! The emulator that this library is loaded into, as the core sees it.

use std::net::TcpStream;

use donjon_core::{
    CallHandler, ClusterEvent, ClusterNode, Core, CoreHandle, Deployment, Image, Invocation,
    Lifecycle, PartBatches, PeerNode, Responder, Unpacker,
};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_workload::workspace;

use crate::agent::AGENT;
use crate::peers::PEERS;
use crate::platforms;

pub static EMULATOR: ThisEmulator = ThisEmulator { core: CoreHandle::new() };
/// What the emulator does for a core in another process, where the driver runs too.
pub static IMAGE: Image = Image::new(&EMULATOR).with_calls(&EMULATOR).with_node(&EMULATOR);

pub struct ThisEmulator {
    /// Set only if the core is in this process.
    pub core: CoreHandle,
}

impl Lifecycle for ThisEmulator {
    fn attach(&self, core: &'static Core) {
        self.core.set(core);
    }

    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        donjon_file_observer::observe_data_folder()
    }

    /// In an unoptimised build, decoding the deepest value takes more than the default stack.
    #[cfg(debug_assertions)]
    fn stack_size(&self) -> usize {
        2 << 20
    }

    fn stop(&self) -> bool {
        AGENT.stop()
    }

    fn terminate(&self, status: i32) -> ! {
        platforms::terminate(status)
    }
}

impl Unpacker for ThisEmulator {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        workspace::unpack(id, parts)
    }

    fn discard(&self, id: u64) {
        workspace::discard(id);
    }
}

impl CallHandler for ThisEmulator {
    fn call(&self, call: Invocation, responder: Responder) {
        AGENT.call(call, responder);
    }
}

impl ClusterNode for ThisEmulator {
    fn cluster_event(&self, event: ClusterEvent) {
        PEERS.handle_event(event);
    }

    fn connected(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        PEERS.adopt(peer, socket, tls);
    }
}
