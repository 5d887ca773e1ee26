//! The native image: shared libraries that arrive over the session and are loaded from memory.
//!
//! A library shares the process with this image. Where the core is in that process too, nothing
//! guards the core against it.

mod call;
mod clock;
mod crash;
mod heap;
mod image;
mod input;
mod loader;
mod modules;
mod process;
mod storage;

use donjon_protocol::fault::Fault;

fn main() {
    heap::share_among_threads();
    donjon_workload::main(&image::IMAGE);
    let program = image::NATIVE.program.wait();
    match program.module.library().map(loader::Library::main) {
        Ok(Some(main)) => process::run(main, &program.arguments),
        Ok(None) => donjon_workload::abort(Fault::failed(
            "the library has no `main`; deploy it to a native enclave, and call its functions",
        )),
        Err(fault) => donjon_workload::abort(fault),
    }
}
