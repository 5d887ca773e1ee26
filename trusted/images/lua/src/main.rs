//! The `lua` image: stock Lua 5.4.

#[allow(unsafe_code)]
mod c;
mod calls;
mod code;
mod image;
mod state;
mod vm;
mod watchdog;

fn main() {
    c::heap::share_one_arena();
    c::console::install();
    donjon_workload::main(&image::IMAGE);
    loop {
        std::thread::park();
    }
}
