//! The volume on a real mount, over a real store and sealed folder.

mod capacity;
mod durability;
mod linux;
mod listing;
mod paths;
mod power;
mod provided;
mod rig;
mod snapshots;
mod tampering;
