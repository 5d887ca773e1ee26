//! The key store and `donjon key`, against the openssl and ssh-keygen commands.

mod audit;
mod certificates;
mod decrypting;
mod destroying;
mod disk;
mod grants;
mod importing;
mod keeping;
mod memory;
mod origin;
mod restoring;
mod signing;
mod store;
mod turns;
