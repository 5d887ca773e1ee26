//! The first process of a VM. It starts itself again to build the jail and the sandbox.

#![forbid(unsafe_code)]

fn main() {
    donjon_launcher::jail::enter_if_asked();
    donjon_guest::run()
}
