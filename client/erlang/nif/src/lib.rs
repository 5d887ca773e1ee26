//! The NIF of the OTP application. `donjon_nif.erl` describes its functions and their replies.

// The macros of rustler test for a target OS that not every compiler knows.
#![allow(unexpected_cfgs)]

mod connect;
mod keys;
mod reply;

use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_erlang_bridge::{
    Attempt, Dispatcher, ErrorReason, PendingRequest, call_request, to_value,
};
use donjon_protocol::session::Request;
use donjon_protocol::value::Value;
use rustler::{Binary, Env, Resource, ResourceArc, Term};

use reply::{defer, failure, reply};

/// How long a call may wait on its scheduler: long enough for a P-256 signature.
const PATIENCE: Duration = Duration::from_micros(80);

struct ConnectionResource(Arc<Dispatcher>);

#[rustler::resource_impl]
impl Resource for ConnectionResource {}

// The dispatcher's locks do not poison, and a panic leaves its queues consistent.
impl std::panic::RefUnwindSafe for ConnectionResource {}

#[rustler::nif]
fn submit<'a>(
    connection: ResourceArc<ConnectionResource>,
    tag: Term<'a>,
    to: Term,
    body: Binary,
) -> Term<'a> {
    let (env, start) = (tag.get_env(), Instant::now());
    let term = match request(to, &body).map(|it| connection.0.attempt(it, PATIENCE)) {
        Ok(Attempt::Done(outcome)) => reply(env, outcome),
        Ok(Attempt::Pending(pending)) => defer(&connection.0, pending, tag),
        Err(why) => failure(env, &why),
    };
    report_time_used(env, start);
    term
}

/// Sending a large request can block, so it is left to a worker, where a timeout can end the wait.
#[rustler::nif(schedule = "DirtyCpu")]
fn submit_large<'a>(
    connection: ResourceArc<ConnectionResource>,
    tag: Term<'a>,
    to: Term,
    body: Binary,
) -> Term<'a> {
    match request(to, &body) {
        Ok(request) => defer(&connection.0, PendingRequest::unsent(request), tag),
        Err(why) => failure(tag.get_env(), &why),
    }
}

/// `to` is a function's name, or the atom `key`.
fn request(to: Term, body: &[u8]) -> Result<Request, ErrorReason> {
    let malformed = |what| ErrorReason::new("badarg", what);
    let body = donjon_erlang_bridge::EncodedTerm::parse(body);
    let body = to_value(body.ok_or_else(|| malformed("an argument is of an unknown type"))?)?;
    if to.is_atom() {
        let request = keys::request(&body).map(Request::Key);
        return request.ok_or_else(|| malformed("a key's label, type or option is not valid"));
    }
    let function = to.decode().map_err(|_| malformed("the function's name is not UTF-8"))?;
    call_request(Value::Text(function), body)
}

/// Tells the scheduler how much of its time slice, which is one millisecond, has been used.
fn report_time_used(env: Env, start: Instant) {
    let percent = (start.elapsed().as_micros() / 10).clamp(1, 100);
    rustler::schedule::consume_timeslice(env, percent as i32);
}

rustler::init!("donjon_nif");
