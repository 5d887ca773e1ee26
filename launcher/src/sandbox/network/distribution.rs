//! Asks the workload's node whether a port is that of Erlang's distribution.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::namespaces::WireSide;
use super::reactor::Message;
use super::relay::RelayContext;
use super::sockets;

/// An abstract socket, which takes a port as two bytes and answers with one.
const NAME: &[u8] = b"donjon-distribution";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Asks the node, and posts the message that `then` makes of the answer. The answer is `None` if
/// the node gave none.
pub fn ask(
    cx: &RelayContext,
    port: u16,
    then: impl FnOnce(Option<bool>) -> Option<Message> + Send + 'static,
) {
    let mailbox = cx.reactor.mailbox.clone();
    let post = move |answer| then(answer).into_iter().for_each(|it| mailbox.post(it));
    match connect(cx) {
        Ok(None) => post(Some(false)),
        Err(_) => post(None),
        Ok(Some(node)) => {
            let mut question = Question { post: Some(post), answer: None };
            let _ = cx.host.spawn("distribution", move || question.put(node, port));
        }
    }
}

/// The answer is posted when this is dropped, so that it is posted even if no thread could be
/// started.
struct Question<F: FnOnce(Option<bool>)> {
    post: Option<F>,
    answer: Option<bool>,
}

impl<F: FnOnce(Option<bool>)> Question<F> {
    fn put(&mut self, mut node: UnixStream, port: u16) {
        let mut answer = [0];
        let asked = node
            .set_nonblocking(false)
            .and_then(|()| node.set_read_timeout(Some(ANSWER_TIMEOUT)))
            .and_then(|()| node.write_all(&port.to_be_bytes()))
            .and_then(|()| node.read_exact(&mut answer));
        self.answer = asked.ok().map(|()| answer != [0]);
    }
}

impl<F: FnOnce(Option<bool>)> Drop for Question<F> {
    fn drop(&mut self) {
        self.post.take().into_iter().for_each(|post| post(self.answer));
    }
}

/// `None` if there is no node.
fn connect(cx: &RelayContext) -> Result<Option<UnixStream>> {
    if !cx.policy.is_beam {
        return Ok(None);
    }
    cx.namespaces.enter(WireSide::Workload)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, sockets::FLAGS, None)?;
    match net::connect(&socket, &SocketAddrUnix::new_abstract_name(NAME)?) {
        Err(Errno::CONNREFUSED) => Ok(None),
        connected => connected.map(|()| Some(socket.into())),
    }
}
