//! `donjon system`, and Debian's web servers with their keys in the store, set up as
//! `docs/servers.md` says.

mod apache;
mod guide;
mod install;
mod memory;
mod nginx;
mod site;
mod system;
mod tpm;
