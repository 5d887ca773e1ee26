//! One group of figures in each module, with what the page says of it.

mod call;
mod cluster;
mod container;
mod coordinator;
mod data;
mod deploy;
mod erlang;
mod gramine;
mod idle;
mod keys;
mod lua;
mod native;
mod pkcs11;
mod published;
mod rabbitmq;
mod resume;
mod servers;
mod start;
mod tls;
mod vm;
mod workloads;

use crate::rig::Rig;

pub struct Group {
    pub name: &'static str,
    pub title: &'static str,
    /// In Markdown: how it is measured, and what stays true whatever the figures are.
    pub about: &'static str,
    /// Records nothing if this machine cannot run it.
    pub measure: fn(&Rig),
}

pub const GROUPS: [&Group; 21] = [
    &workloads::GROUP,
    &start::GROUP,
    &call::GROUP,
    &published::GROUP,
    &rabbitmq::GROUP,
    &idle::GROUP,
    &deploy::GROUP,
    &container::GROUP,
    &data::GROUP,
    &coordinator::GROUP,
    &resume::GROUP,
    &keys::GROUP,
    &pkcs11::GROUP,
    &servers::GROUP,
    &native::GROUP,
    &erlang::GROUP,
    &lua::GROUP,
    &tls::GROUP,
    &cluster::GROUP,
    &gramine::GROUP,
    &vm::GROUP,
];

/// The ratio that counts as noise where a cost should not grow at all. The page calls it a fifth.
const STEADY: f64 = 1.2;
