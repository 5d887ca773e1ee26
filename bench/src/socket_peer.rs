//! A UNIX socket's round trip, which is the yardstick for calls on one machine.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::samples::seconds;

/// The mean seconds of one byte each way, between two threads that block.
pub fn socket_round_trip(trips: i64) -> f64 {
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let echo = std::thread::spawn(move || {
        while far.read_exact(&mut [0]).and_then(|()| far.write_all(&[0])).is_ok() {}
    });
    let trip = |_| near.write_all(&[0]).and_then(|()| near.read_exact(&mut [0])).unwrap();
    let time = seconds(|| (0..trips).for_each(trip));
    drop(near);
    echo.join().unwrap();
    time / trips as f64
}
