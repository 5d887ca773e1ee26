//! Serves an image to a core that is another process.

use std::io::{self, BufReader, Read};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use donjon_core::{Image, Requester, Responder, Service};
use donjon_protocol::encoding::read_frame;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Envelope, Stream};
use donjon_protocol::value::Value;
use parking_lot::Mutex;
use rustix::io::FdFlags;

use crate::direct;
use crate::messages::{Ask, CONTROL_DESCRIPTOR, Event, Order, Outcome, Parts, Request};
use crate::socket::{self, UNLIMITED};

static CORE: OnceLock<Core> = OnceLock::new();

struct Core {
    image: &'static dyn Image,
    control: UnixStream,
    asks: Mutex<BufReader<UnixStream>>,
    changes: OnceLock<OwnedFd>,
}

/// Takes orders on the socket that the process has inherited. If it has none, the process ends.
pub fn attach(image: &'static dyn Image) {
    static ATTACHING: Mutex<()> = Mutex::new(());
    let _once = ATTACHING.lock();
    if CORE.get().is_none()
        && let Err(error) = connect(image)
    {
        eprintln!("donjon: cannot reach the core: {error}");
        image.terminate(1)
    }
}

fn connect(image: &'static dyn Image) -> io::Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: the sandbox's first process left the socket there for us, and this runs only once.
    let control = unsafe { UnixStream::from_raw_fd(CONTROL_DESCRIPTOR) };
    rustix::io::fcntl_setfd(&control, FdFlags::CLOEXEC)?;
    let (Order::Welcome(identity), Some(asks)) = socket::receive_with_descriptor(&control)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    crate::assume(*identity);
    let asks = BufReader::new(asks.into()).into();
    let core = CORE.get_or_init(|| Core { image, control, asks, changes: OnceLock::new() });
    socket::send(&core.control, &Event::Ready)?;
    donjon_core::spawn("donjon-orders", || core.obey()).map_err(io::Error::other)
}

impl Core {
    fn obey(&self) {
        let image = self.image;
        while let Ok((order, descriptor)) = socket::receive_with_descriptor(&self.control) {
            match (order, descriptor) {
                (Order::Serve, Some(requests)) => {
                    let work = move || _ = serve(image, requests);
                    let thread =
                        donjon_core::spawn_with_stack("donjon-calls", image.stack_size(), work);
                    thread.unwrap_or_else(|fault| crate::abort(fault));
                }
                (Order::Stop, _) if !image.stop() => end(0, None),
                (Order::Changes, Some(flag)) => _ = self.changes.set(flag),
                (Order::Admit(admission), Some(socket)) => direct::admit(image, admission, socket),
                (Order::Settle(closed), _) => {
                    direct::settle(&closed);
                    tell(&Event::Settled);
                }
                (Order::Cluster(event), _) => image.cluster_event(event),
                (Order::Connected(peer), Some(relay)) => image.connected(peer, relay.into(), None),
                _ => {}
            }
        }
    }
}

/// Requests are carried out in their order. Only a call may be answered later.
fn serve(image: &'static dyn Image, requests: OwnedFd) -> io::Result<()> {
    let requests = Arc::new(UnixStream::from(requests));
    // The core closes its half when the client that a request is for has gone.
    Requester::serve(requests.clone());
    let (mut reader, socket) = (BufReader::new(&*requests), Arc::new(Mutex::new(requests.clone())));
    loop {
        let Envelope { id, body: request } = read_frame(&mut reader, UNLIMITED)?;
        let socket = socket.clone();
        let responder = Responder::new(move |body: Outcome| {
            // If the core has gone, this process is about to be killed.
            let _ = socket::send(&socket.lock(), &Envelope { id, body });
        });
        let done = |()| Value::Null;
        let outcome = match request {
            Request::Call(call) => {
                image.call(call, responder);
                continue;
            }
            Request::Unpack(id) => {
                receive_parts(&mut reader, |parts| image.unpack(id, parts)).map(done)
            }
            Request::Discard(id) => {
                image.discard(id);
                Ok(Value::Null)
            }
            Request::Run(program, arguments) => image.run(&program, &arguments).map(done),
            Request::Boot(deployments) => image.boot(&deployments).map(done),
            Request::Load(it) => image.load(&it).map(|()| Value::Bool(image.wants_restart())),
            Request::Command(message) => image.command(&message).map(Value::Bytes),
        };
        responder.respond(outcome);
    }
}

/// Hands the batches of one workload to `unpack`, and reads past those that it leaves.
pub fn receive_parts(
    mut source: impl Read,
    unpack: impl FnOnce(donjon_core::Parts) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut is_broken = false;
    let mut batches = std::iter::from_fn(|| {
        let batch = (!is_broken).then(|| read_frame::<Parts>(&mut source, UNLIMITED))?;
        is_broken = batch.is_err();
        batch.map_err(Fault::failed).transpose()
    })
    .fuse();
    let unpacked = unpack(&mut batches);
    batches.for_each(drop);
    unpacked
}

fn request(ask: &Ask) -> Outcome {
    let mut asks = CORE.wait().asks.lock();
    let answer = socket::send(asks.get_ref(), ask).and_then(|()| read_frame(&mut *asks, UNLIMITED));
    answer.map_err(|error| Fault::failed(format!("the core did not answer: {error}")))?
}

pub fn ask(service: Service) -> Outcome {
    request(&Ask::Service(service))
}

/// Costs one system call if nothing has changed.
pub fn seal_changes() -> Result<(), Fault> {
    match CORE.wait().changes.get().map(rustix::io::ioctl_fionread) {
        Some(Ok(0)) => Ok(()),
        _ => request(&Ask::Sync).map(drop),
    }
}

/// An event is one small write, which the kernel does not mix with another thread's.
pub fn tell(event: &Event) {
    // If the core has gone, this process is about to be killed.
    let _ = socket::send(&CORE.wait().control, event);
}

pub fn publish(id: u64) -> Result<(), Fault> {
    request(&Ask::Publish(id)).map(drop)
}

pub fn print(stream: Stream, bytes: &[u8]) {
    // If the core has gone, this process is about to be killed.
    let _ = request(&Ask::Print(stream, bytes.to_vec().into()));
}

pub fn end(status: u8, cause: Option<Fault>) -> ! {
    direct::report_what_can_be();
    cause.into_iter().for_each(|cause| tell(&Event::Ending(cause)));
    CORE.wait().image.terminate(status.into())
}
