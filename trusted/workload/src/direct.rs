//! Serves the direct connections that the core admits: plain calls, and nothing else.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use donjon_channel::{Channel, Ring, descriptor};
use donjon_core::{
    Admission, Allowance, Image, Invocation, RequestReader, Requester, Responder, TlsLink,
};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::encoding::Deframer;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Envelope, Request};
use donjon_protocol::tls::Acceptor;
use donjon_protocol::value::Value;
use parking_lot::Mutex;
use rustix::net::RecvFlags;

use crate::messages::WorkloadEvent;
use crate::remote;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_THREADS_PER_CALLER: usize = 256;
/// Calls are counted for at most this many functions, with names of at most this length. Any other
/// call is reported by itself.
const MOST_COUNTED: usize = 256;

static OPEN: Mutex<BTreeMap<u64, Arc<DirectConnection>>> = Mutex::new(BTreeMap::new());
static ALLOWANCES: Mutex<BTreeMap<PublicKey, Weak<Allowance>>> = Mutex::new(BTreeMap::new());

struct DirectConnection {
    id: u64,
    socket: TcpStream,
    link: OnceLock<Arc<TlsLink>>,
    /// The calls of each function that the core has not heard of. `None` once it is closed.
    unreported: Mutex<Option<BTreeMap<String, u32>>>,
}

/// If the connection cannot be served, its socket closes, and the caller makes its calls through
/// the core.
pub fn admit(image: &'static Image, admission: Admission, socket: OwnedFd) {
    let allowance = allowance_of(admission.caller);
    // A call that hangs keeps its thread after its session has ended.
    if Arc::strong_count(&allowance) > MOST_THREADS_PER_CALLER {
        return;
    }
    let (id, unreported) = (admission.id, Mutex::new(Some(BTreeMap::new())));
    let connection =
        DirectConnection { id, socket: socket.into(), link: OnceLock::new(), unreported };
    let connection = Arc::new(connection);
    OPEN.lock().insert(id, connection.clone());
    let ours = connection.clone();
    let serving =
        donjon_core::spawn_with_stack("donjon-direct", image.lifecycle.stack_size(), move || {
            let _ = ours.serve(image, &admission, allowance);
            ours.close();
        });
    serving.unwrap_or_else(|_| connection.close());
}

/// Closes some connections, and tells the core of the calls on all.
pub fn settle(closed: &[u64]) {
    let open: Vec<_> = OPEN.lock().values().cloned().collect();
    for connection in open {
        if closed.contains(&connection.id) { connection.close() } else { connection.report() }
    }
}

/// Reports the counts of a process that is ending. It waits for no lock, since a thread that has
/// crashed may hold any of them.
pub fn report_what_can_be() {
    for connection in OPEN.try_lock().iter().flat_map(|open| open.values()) {
        connection.unreported.try_lock().iter_mut().for_each(|it| connection.report_from(it));
    }
}

impl DirectConnection {
    fn serve(
        &self,
        image: &'static Image,
        admission: &Admission,
        allowance: Arc<Allowance>,
    ) -> io::Result<()> {
        let link = shake_hands(self.socket.try_clone()?, admission)?;
        let link = self.link.get_or_init(|| link);
        Requester::serve(link.clone());
        link.send(0, Answer::Done);
        let mut inbox = RequestReader::new(link.clone(), allowance, true);
        let timeout = crate::identity().limits.timeout;
        let fault = loop {
            let (Envelope { id, body }, lease) = match inbox.next_request() {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(()),
                Err(fault) => break fault,
            };
            let Request::Call { function, arguments: Value::List(arguments), receipt: false } =
                body
            else {
                break Fault::failed("a direct connection carries only plain calls");
            };
            if !admission.direct.carries(&function) {
                remote::tell(&WorkloadEvent::Called(self.id, shortened(&function), 1, false));
                break Fault::refused("no grant covers that call");
            }
            if !self.count(&function) {
                return Ok(());
            }
            let link = link.clone();
            let responder = Responder::new(move |result| {
                let result = remote::seal_changes().and(result);
                link.send(id, result.map_or_else(Answer::Fault, |it| Answer::Returned(it, None)));
                link.release_when_flushed(lease);
            });
            let call = Invocation {
                function,
                arguments,
                may_run_code: false,
                timeout,
                own_code_only: true,
            };
            image.call(call, responder);
        };
        inbox.refuse(fault);
        Ok(())
    }

    /// Returns false if the connection is closed. The core hears of a function's first call before
    /// that runs, so a crash cannot hide which function was called.
    fn count(&self, function: &str) -> bool {
        let Some(unreported) = &mut *self.unreported.lock() else { return false };
        if let Some(count) = unreported.get_mut(function).filter(|count| **count < u32::MAX) {
            *count += 1;
            return true;
        }
        remote::tell(&WorkloadEvent::Called(self.id, shortened(function), 1, true));
        if unreported.len() < MOST_COUNTED && function.len() <= MOST_COUNTED {
            unreported.entry(function.into()).or_default();
        }
        true
    }

    fn report(&self) {
        self.report_from(&mut self.unreported.lock());
    }

    fn report_from(&self, unreported: &mut Option<BTreeMap<String, u32>>) {
        let counts = unreported.iter_mut().flat_map(std::mem::take).filter(|(_, count)| *count > 0);
        counts.for_each(|(name, count)| {
            remote::tell(&WorkloadEvent::Called(self.id, name, count, true))
        });
    }

    fn close(&self) {
        let mut unreported = self.unreported.lock();
        self.report_from(&mut unreported);
        *unreported = None;
        drop(unreported);
        self.link.get().into_iter().for_each(|link| link.close());
        let _ = self.socket.shutdown(Shutdown::Both);
        OPEN.lock().remove(&self.id);
    }
}

fn shortened(function: &str) -> String {
    function.chars().take(MOST_COUNTED).collect()
}

fn allowance_of(caller: PublicKey) -> Arc<Allowance> {
    let mut allowances = ALLOWANCES.lock();
    allowances.retain(|_, it| it.strong_count() > 0);
    allowances.get(&caller).and_then(Weak::upgrade).unwrap_or_else(|| {
        let allowance = Allowance::within(&crate::identity().limits);
        allowances.insert(caller, Arc::downgrade(&allowance));
        allowance
    })
}

fn shake_hands(socket: TcpStream, admission: &Admission) -> io::Result<Arc<TlsLink>> {
    let (client, own) = &admission.keys;
    let mut tls = Acceptor::new(own).and_then(|it| it.accept()).map_err(io::Error::other)?;
    let (mut offer, mut received, mut reply) = (None, [0; 8192], Vec::new());
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    while tls.established().is_none() {
        let receive =
            || descriptor::receive(&socket, &mut received, &mut offer, RecvFlags::empty());
        let length @ 1.. = rustix::io::retry_on_intr(receive)? else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        tls.absorb(&received[..length], &mut Deframer::new(0)).map_err(io::Error::other)?;
        tls.drain(&mut reply);
        io::Write::write_all(&mut &socket, reply.drain(..).as_slice())?;
    }
    if tls.established().is_none_or(|(key, _)| key != *client) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.set_read_timeout(None)?;
    let ring = offer.and_then(|file| Ring::accept(file.as_fd()).ok());
    Ok(TlsLink::new(Channel::new(socket, ring), tls))
}
