//! The tls image, with real clients before it and real servers behind it.

mod backends;
mod client_certificates;
mod clients;
mod limits;
mod memory;
mod ports;
mod proof;
mod recipes;
mod reload;
mod resumption;
mod scan;
mod sites;
mod streams;
mod support;
mod tunnels;
