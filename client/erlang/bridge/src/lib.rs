//! What the NIF and the node share: Erlang terms as values, and the dispatcher of requests.

#![forbid(unsafe_code)]

mod dispatcher;
mod failure;
mod term;
mod value;

pub use dispatcher::{Attempt, Dispatcher, PendingRequest, RequestOutcome, WaitingCaller};
pub use failure::ErrorReason;
pub use term::{EncodedTerm, VERSION};
pub use value::{call_request, encode, encode_result, to_value};
