//! Backups and restores, upgrades that keep what they are not told to change, and slow stops.

mod attacks;
mod hosts;
mod interruptions;
mod rig;
mod round_trips;
mod stopping;
mod upgrades;
