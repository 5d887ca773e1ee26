//! The sandbox of a split bundle, against a `core` that is not Donjon's. All that it aims at is set
//! up here.

mod confinement;
mod limits;
mod rig;
mod volume;
