//! A caller gives up on a store that has stopped answering, so a server's worker does not hang.

use std::os::unix::net::{UnixListener, UnixStream};

use donjon_client::Options;
use donjon_tests::{Machine, eventually, signal};

struct Frozen(u32);

impl Frozen {
    fn new(pid: u32) -> Self {
        signal(pid, "STOP");
        eventually("each of its threads has stopped", || {
            let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
            let mut states = threads.flat_map(|it| std::fs::read_to_string(it.path().join("stat")));
            states.all(|state| state.contains(") T ")).then_some(())
        });
        Self(pid)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        signal(self.0, "CONT");
    }
}

#[test]
fn a_caller_gives_up_on_a_frozen_enclave_or_host() {
    let machine = Machine::default();
    machine.donjon(&["start", "keys", "--name", "keys"]).ok();
    let folder = machine.home().join("enclaves/keys");
    let token = std::fs::read_to_string(folder.join("local.token")).unwrap();
    let connect = |socket: &str| Options::with_token(&token).at(socket).connect();
    let store = folder.join("callers/socket").display().to_string();

    let (deaf, full) = (machine.path("deaf"), machine.path("full"));
    let hosts = [&deaf, &full].map(|path| UnixListener::bind(path).unwrap());
    rustix::net::listen(&hosts[1], 0).unwrap();
    let _queued = UnixStream::connect(&full).unwrap();

    let frozen = Frozen::new(machine.pid("keys"));
    std::thread::scope(|scope| {
        let silence = "has not answered in 30s";
        for (socket, why) in [(&store, silence), (&deaf, silence), (&full, "timed out")] {
            scope.spawn(move || {
                let error = connect(socket).err().unwrap();
                assert!(error.to_string().contains(why) && !error.is_interruption(), "{error}");
            });
        }
    });
    drop(frozen);
    assert!(connect(&store).unwrap().keys().unwrap().is_empty());
}
