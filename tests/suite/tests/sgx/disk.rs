//! A sealed folder in the hands of its host, who may have learnt a key.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use donjon_host::launcher::{Quota, SealedFolder};
use donjon_platforms::LauncherLink;
use donjon_protocol::control::MAX_CONTROL_MESSAGE;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::identity::Identity;
use donjon_store::Sealed;
use donjon_tests::Outcome;

pub fn copy(from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    fs::create_dir_all(to).unwrap();
    Outcome::of(Command::new("cp").arg("-rT").arg(from).arg(to), b"").ok();
}

/// Returns once the folder is free again.
pub fn with_store<T>(folder: &Path, identity: &Identity, work: impl FnOnce(Sealed) -> T) -> T {
    let mut sealed_folder = SealedFolder::open(folder, Quota::unlimited()).unwrap();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let server = std::thread::spawn(move || {
        while let Ok(ask) = read_frame(&theirs, MAX_CONTROL_MESSAGE) {
            theirs.write_all(&frame(&sealed_folder.serve(ask).unwrap())).unwrap();
        }
    });
    let host = Arc::new(LauncherLink::over(ours.into()));
    let result = work(Sealed::find(&host, identity).unwrap().unwrap());
    drop(host);
    server.join().unwrap();
    result
}
