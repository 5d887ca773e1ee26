//! A loopback address behind which every visitor gets one enclave, as a dishonest host would have it.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE};

pub fn to(host: &str, name: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, host) = (listener.local_addr().unwrap().to_string(), host.to_owned());
    let request = frame(&HostRequest::Connect { owner: None, name: name.parse().unwrap() });
    thread::spawn(move || {
        for visitor in listener.incoming().flatten() {
            let _ = relay(&visitor, &host, &request);
        }
    });
    address
}

fn relay(visitor: &TcpStream, host: &str, request: &[u8]) -> io::Result<()> {
    let _: HostRequest = read_frame(visitor, MAX_HOST_MESSAGE)?;
    let mut host = TcpStream::connect(host)?;
    host.write_all(request)?;
    for (from, to) in [(visitor, &host), (&host, visitor)] {
        let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
    }
    Ok(())
}
