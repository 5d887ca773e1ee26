//! The parts of a VM's init that need no VM.

mod bundle;
mod dhcp;
mod disk;
mod evidence;
#[path = "../../../../../protocol/tests/support/mod.rs"]
mod support;
