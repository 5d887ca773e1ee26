//! An operator's day with a release: deploys, rollbacks, stops, `exec`, `cp`, `status` and `logs`.

mod book;
mod deploys;
mod kills;
mod logs;
mod programs;
mod stopping;
