//! The emulator that this library is loaded into, as the core sees it.

use std::net::TcpStream;

use donjon_core::{ClusterEvent, Deployment, Image, Invocation, PartBatches, PeerNode, Responder};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_workload::workspace;

use crate::agent::AGENT;
use crate::peers::PEERS;
use crate::platforms;

pub struct ThisEmulator;

impl Image for ThisEmulator {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        workspace::unpack(id, parts)
    }

    fn discard(&self, id: u64) {
        workspace::discard(id);
    }

    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        donjon_file_observer::observe_data_folder()
    }

    fn call(&self, call: Invocation, responder: Responder) {
        AGENT.call(call, responder);
    }

    fn cluster_event(&self, event: ClusterEvent) {
        PEERS.handle_event(event);
    }

    fn connected(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        PEERS.adopt(peer, socket, tls);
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
