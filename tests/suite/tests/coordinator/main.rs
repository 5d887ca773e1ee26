//! `donjon coordinator`, with hosts that crash, roll back and fork.

mod enrolment;
mod impostors;
mod kills;
mod outages;
mod replicated;
mod rig;
mod rollback;
