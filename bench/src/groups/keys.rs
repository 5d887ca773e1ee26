//! Not yet written.

pub fn measure(_: &crate::rig::Rig) {}
