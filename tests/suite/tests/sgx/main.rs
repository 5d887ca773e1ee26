//! Hardware evidence without the hardware: real quotes, a stand-in for SGX, and Gramine's signer.

mod input;
mod real_evidence;
mod session;
mod signer;
mod stand_in;
#[path = "../guards/tap.rs"]
mod tap;
mod test_root;
