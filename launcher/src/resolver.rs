//! A name server over TCP for an enclave of one process.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::connector::readable;
use crate::dns;

const AT_ONCE: usize = 32;

pub fn serve(listener: &TcpListener, exited: &OwnedFd) {
    let busy = Arc::new(());
    while !readable([exited.as_fd(), listener.as_fd()], None)[0] {
        if Arc::strong_count(&busy) > AT_ONCE {
            std::thread::sleep(Duration::from_millis(10));
        } else if let Ok((client, _)) = listener.accept() {
            let busy = busy.clone();
            // An enclave whose question is dropped asks again.
            let _ = crate::spawn("resolver", move || {
                drop((dns::serve_stream(client, |query| query.answer(|_, _| ())), busy))
            });
        } else {
            crate::pause_after_failed_accept();
        }
    }
}
