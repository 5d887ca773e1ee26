//! The native image: shared libraries that arrive over the session and are loaded from memory.
//!
//! A library shares the process with the core, so nothing here guards the core against it. What
//! keeps a library from the host is the launcher's sandbox.

mod call;
mod clock;
mod crash;
mod heap;
mod image;
mod input;
mod loader;
mod modules;
mod process;

use donjon_protocol::fault::Fault;

fn main() {
    heap::share_among_threads();
    let enclave = donjon_core::main(&image::NATIVE);
    let program = image::NATIVE.program.wait();
    match program.module.library().map(loader::Library::main) {
        Ok(Some(main)) => process::run(main, &program.arguments),
        Ok(None) => enclave.abort(Fault::failed(
            "the library has no `main`; deploy it to a native enclave, and call its functions",
        )),
        Err(fault) => enclave.abort(fault),
    }
}
