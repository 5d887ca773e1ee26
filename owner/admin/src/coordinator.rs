//! An owner's requests to a coordinator.

use std::io::{self, Read};
use std::time::Duration;

use donjon_protocol::coordinator::{
    BANNER, CoordinatorAddress, CoordinatorAnswer, CoordinatorRequest, CoordinatorTask,
    MAX_COORDINATOR_MESSAGE, Position,
};
use donjon_protocol::crypto::Secret;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::identity::Name;
use donjon_protocol::text::Escaped;
use donjon_protocol::tls::MessageStream;
use donjon_session::{Address, Error, Result};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Tries each address in turn. Gives the position on record, if the answer has one.
pub fn ask(
    coordinator: &CoordinatorAddress,
    key: &Secret,
    name: &Name,
    task: CoordinatorTask,
) -> Result<Option<Position>> {
    let request = CoordinatorRequest { owner: key.public_key(), name: name.clone(), task };
    let mut failures = Vec::new();
    for address in &coordinator.addresses {
        let place = format!("the coordinator at {}", Escaped(address));
        failures.push(match exchange(address, coordinator, key, &request) {
            Ok(CoordinatorAnswer::Done) => return Ok(None),
            Ok(CoordinatorAnswer::Recorded(position)) => return Ok(position),
            Ok(CoordinatorAnswer::Fault(fault)) if fault.kind == FaultKind::Host => {
                Error::Input(format!("{place} cannot serve: {}", Escaped(&fault.message)))
            }
            Ok(CoordinatorAnswer::Fault(fault)) => {
                return Err(Error::Untrusted(format!("{place} says: {}", Escaped(&fault.message))));
            }
            Ok(_) => Error::unexpected(),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Error::Untrusted(format!(
                "{place} is not the one that --coordinator names: {cause}"
            )),
            Err(cause) => Error::Unreachable { address: place, cause },
        });
    }
    Err(failures.into_iter().next().unwrap_or_else(Error::unexpected))
}

fn exchange(
    address: &str,
    coordinator: &CoordinatorAddress,
    key: &Secret,
    request: &CoordinatorRequest,
) -> io::Result<CoordinatorAnswer> {
    let mut socket = Address::Remote(address.into()).dial().map_err(|error| match error {
        Error::Unreachable { cause, .. } => cause,
        other => io::Error::other(other),
    })?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut greeting = [0; BANNER.len()];
    if socket.read_exact(&mut greeting).is_err() || greeting != *BANNER {
        return Err(io::Error::other("no `donjon coordinator` answers there"));
    }
    MessageStream::connect(socket, key, coordinator.key, MAX_COORDINATOR_MESSAGE)?.exchange(request)
}
