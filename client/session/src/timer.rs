//! A time limit that holds against a host that stalls, trickles bytes, or takes none.

use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::{Error, Result};

/// How many times as long the enclave may take over a slow request.
const SLOW: u32 = 10;

pub struct StepTimer {
    socket: TcpStream,
    limit: Duration,
    /// Whether even an honest enclave may need a long time for the current request.
    pub is_slow: bool,
}

impl StepTimer {
    pub fn on(socket: &TcpStream, limit: Option<Duration>) -> Result<Option<Self>> {
        let timer = limit
            .map(|limit| socket.try_clone().map(|socket| Self { socket, limit, is_slow: false }));
        timer.transpose().map_err(Error::lost)
    }

    /// Ends the connection if `step` takes too long. Without a timer, no thread is started.
    pub fn guard<T>(timer: &Option<Self>, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(Self { socket, limit, is_slow }) = timer else { return step() };
        let limit = if *is_slow { *limit * SLOW } else { *limit };
        std::thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let watch = scope.spawn(move || {
                ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                    && socket.shutdown(Shutdown::Both).is_ok()
            });
            let result = step();
            drop(running);
            match watch.join() {
                Ok(true) => Err(Error::lost(format!("there was no answer within {limit:?}"))),
                _ => result,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_a_step_that_stalls_is_ended() {
        let (near, mut far) = UnixStream::pair().unwrap();
        let near = TcpStream::from(OwnedFd::from(near));
        let read = |limit| {
            let timer = StepTimer::on(&near, Some(limit)).unwrap();
            StepTimer::guard(&timer, || (&near).read_exact(&mut [0]).map_err(Error::lost))
        };
        far.write_all(b"x").unwrap();
        read(Duration::from_secs(600)).unwrap();
        assert!(read(Duration::ZERO).unwrap_err().to_string().contains("no answer within"));
    }
}
