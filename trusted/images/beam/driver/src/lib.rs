//! The `beam` kind: boots an Erlang node, calls it, and loads code into it.
//!
//! All of that is done by calls into the node, so it works wherever the [`Emulator`] runs.

#![forbid(unsafe_code)]

mod code;
pub mod crash_dump;
mod image;
pub mod modules;

use std::collections::BTreeMap;

use donjon_core::{CallHandler, ClusterNode, Lifecycle, Unpacker};
use donjon_protocol::fault::Fault;
use donjon_protocol::workload::Area;
use donjon_workload::workspace;
use minicbor::{Decode, Encode};

pub use code::escript_header;
pub use image::Beam;

/// The variables that every program starts with, on a platform that can start programs.
pub const LOGIN_VARIABLES: [(&str, &str); 7] = [
    ("HOME", donjon_core::folder::PATH),
    ("LANG", "C.UTF-8"),
    ("PATH", "/bin"),
    ("TMPDIR", "/tmp"),
    ("USER", "donjon"),
    ("LOGNAME", "donjon"),
    ("SHELL", "/bin/sh"),
];

/// What the driver needs of the emulator, wherever that runs. Calls into the node wait until it has
/// booted.
pub trait Emulator: Lifecycle + Unpacker + CallHandler + ClusterNode {
    /// Puts a deployment's files into the working directory.
    fn publish(&self, id: u64) -> Result<(), Fault>;

    /// Returns the folder that the release of this deployment runs from.
    fn install_release(&self, id: u64) -> Result<String, Fault> {
        Ok(workspace::area(id, Area::Release))
    }

    fn start(&self, launch: EmulatorLaunch) -> Result<(), Fault>;

    /// Whether the node would find something at this path.
    fn exists(&self, path: &str) -> bool;
}

/// What to start an emulator with.
#[derive(Encode, Decode)]
pub struct EmulatorLaunch {
    #[n(0)]
    pub program: NodeProgram,
    #[n(1)]
    pub variables: BTreeMap<String, String>,
    #[n(2)]
    pub arguments: Vec<String>,
    /// The node's name in its cluster.
    #[n(3)]
    pub member: Option<String>,
}

#[derive(Encode, Decode)]
pub enum NodeProgram {
    /// Nothing but OTP, waiting for calls.
    #[n(0)]
    Node,
    /// The release in this folder.
    #[n(1)]
    Release(#[n(0)] String),
    /// The module or escript in this file.
    #[n(2)]
    File(#[n(0)] String),
}
