//! C's standard streams. Output is gathered, and goes to the core without passing a pipe.

use std::io;
use std::ptr::null_mut;
use std::time::Duration;

use donjon_c_library::CookieStream;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Stream::{Errors, Output};
use donjon_workload::identity;
use libc::FILE;
use parking_lot::Mutex;

const BATCH: usize = 64 << 10;
/// How long a run's output may wait for more.
const DELAY: Duration = Duration::from_millis(10);

/// Held while the script waits for input. That blocks the thread that flushes, so the enclave is
/// then idle.
static WAITING: Mutex<()> = Mutex::new(());

unsafe extern "C" {
    static mut stdin: *mut FILE;
    static mut stdout: *mut FILE;
    static mut stderr: *mut FILE;
}

pub struct ScriptInput;
pub struct ScriptOutput(pub donjon_protocol::session::Stream);

impl CookieStream for ScriptInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if identity().name.is_some() {
            return Ok(0);
        }
        flush_output();
        let _waiting = WAITING.lock();
        let length = io::Read::read(&mut io::stdin(), buffer)?;
        donjon_workload::count_input(length);
        Ok(length)
    }
}

impl CookieStream for ScriptOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.0 == Errors {
            flush_output();
        }
        bytes.chunks(BATCH).for_each(|batch| donjon_workload::print(self.0, batch));
        Ok(())
    }
}

/// Must be called before there is a second thread.
pub fn install() {
    // SAFETY: the C library lets a program assign these, and no other thread can be reading them.
    unsafe {
        stdin = ScriptInput.open(c"r");
        stdout = ScriptOutput(Output).open(c"w");
        stderr = ScriptOutput(Errors).open(c"w");
    }
    // SAFETY: the stream is unused, and the buffer has this size and is never freed.
    unsafe { libc::setvbuf(stdout, vec![0; BATCH].leak().as_mut_ptr(), libc::_IOFBF, BATCH) };
    // SAFETY: the stream is unused, and an unbuffered one takes a null buffer.
    unsafe { libc::setvbuf(stderr, null_mut(), libc::_IONBF, 0) };
}

pub fn flush_now_and_then() -> Result<(), Fault> {
    donjon_core::spawn("lua-output", || {
        loop {
            std::thread::sleep(DELAY);
            drop(WAITING.lock());
            flush_output();
        }
    })
}

fn flush_output() {
    // SAFETY: the stream has a lock, and Lua refuses to close it.
    unsafe { libc::fflush(stdout) };
}

/// Flushes every stream, files included.
pub fn flush_all() {
    // SAFETY: a null stream stands for all of them.
    unsafe { libc::fflush(null_mut()) };
}
