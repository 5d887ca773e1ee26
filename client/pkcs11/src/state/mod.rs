//! What the caller's threads share, and what becomes of it in a fork.

pub mod fork;
pub mod module;
pub mod token;
