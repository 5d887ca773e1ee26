//! Named enclaves over time: sealed state, restarts, upgrades, grants and the audit log.

mod app;
mod audit;
mod callers;
mod damage;
mod durability;
mod folder;
mod grants;
mod logs;
mod native;
mod passphrase;
mod releases;
mod snapshot;
mod upgrade;
mod volume;
mod witness;
