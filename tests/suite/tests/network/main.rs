//! A workload's network. Each test has hosts of its own, which lead nowhere else.

mod dialling;
mod distribution;
mod lookups;
mod publishing;
mod rig;
mod rules;
mod streams;
mod udp;
