//! A disk that a test can fill.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use crate::{Outcome, skip};

pub struct SmallDisk(PathBuf);

impl SmallDisk {
    /// `size` is as for tmpfs. Without root the test is skipped.
    pub fn mount(path: PathBuf, size: &str) -> Option<Self> {
        fs::create_dir_all(&path).unwrap();
        let options = ["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"];
        let mounted = Outcome::of(Command::new("mount").args(options).arg(&path), b"");
        if mounted.status != 0 {
            skip("mounting needs root");
        }
        (mounted.status == 0).then(|| Self(path))
    }

    /// Takes every block that is free.
    pub fn fill(&self) {
        let mut ballast = File::options().append(true).create(true).open(self.ballast()).unwrap();
        while ballast.write_all(&[1; 64 << 10]).is_ok() {}
    }

    pub fn free(&self) {
        fs::remove_file(self.ballast()).unwrap();
    }

    fn ballast(&self) -> PathBuf {
        self.0.join("BALLAST")
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
