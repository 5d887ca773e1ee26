//! The data folder as programs find it, and what is left of it after a kill or a stop.

mod endurance;
mod failures;
mod given;
mod limits;
mod moments;
mod programs;
mod released;
mod rig;
mod ways;
