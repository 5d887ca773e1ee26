//! The command line that a release gets, and what is said of all that it cannot have.

mod flags;
mod folder;
mod mix;
mod refusals;
mod relx;
