//! What the NIF and the node share: Erlang terms as values, and a pool of sessions.

#![forbid(unsafe_code)]

mod failure;
mod pool;
mod term;
mod value;

pub use failure::Failure;
pub use pool::{Attempt, Outcome, Pending, Pool, Waiter};
pub use term::{Term, VERSION};
pub use value::{call_request, encode, encode_result, to_value};
