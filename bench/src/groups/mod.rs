//! One group of figures in each module.

mod call;
mod data;
mod deploy;
mod gramine;
mod relay;
mod resume;
mod start;
mod workloads;

use crate::rig::Rig;

type Group = fn(&Rig);

pub const GROUPS: [(&str, Group); 8] = [
    ("workloads", workloads::measure),
    ("start", start::measure),
    ("call", call::measure),
    ("deploy", deploy::measure),
    ("data", data::measure),
    ("relay", relay::measure),
    ("resume", resume::measure),
    ("gramine", gramine::measure),
];

/// What noise is allowed, where a cost should not grow at all.
const STEADY: f64 = 1.2;
