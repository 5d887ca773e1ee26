//! One group of figures in each module.

mod call;
mod cluster;
mod data;
mod deploy;
mod erlang;
mod gramine;
mod keys;
mod lua;
mod native;
mod pkcs11;
mod relay;
mod resume;
mod servers;
mod start;
mod tls;
mod workloads;

use crate::rig::Rig;

type Group = fn(&Rig);

pub const GROUPS: [(&str, Group); 16] = [
    ("workloads", workloads::measure),
    ("start", start::measure),
    ("call", call::measure),
    ("deploy", deploy::measure),
    ("data", data::measure),
    ("relay", relay::measure),
    ("resume", resume::measure),
    ("gramine", gramine::measure),
    ("keys", keys::measure),
    ("pkcs11", pkcs11::measure),
    ("servers", servers::measure),
    ("native", native::measure),
    ("erlang", erlang::measure),
    ("lua", lua::measure),
    ("tls", tls::measure),
    ("cluster", cluster::measure),
];

/// What noise is allowed, where a cost should not grow at all.
const STEADY: f64 = 1.2;
