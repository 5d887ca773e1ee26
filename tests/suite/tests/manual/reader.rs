//! A user at a terminal, on a private system.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Once;

use donjon_tests::manual::Page;
use donjon_tests::{Namespaces, Outcome, built, container_image, package, tools};

use crate::steps::{Step, matches, steps};

/// Unpacked once for all the tests, since that takes longer than most pages do.
fn unpacked_package() -> &'static str {
    const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/package");
    static UNPACKING: Once = Once::new();
    let package = package();
    UNPACKING.call_once(|| {
        let _ = fs::remove_dir_all(FOLDER);
        Outcome::of(Command::new("dpkg-deb").args(["--extract", &package, FOLDER]), b"").ok();
    });
    FOLDER
}

pub struct Reader {
    namespaces: Option<Namespaces>,
    shell: Child,
    statuses: BufReader<ChildStdout>,
    /// Holds each step's script and output. The user's home is in it too.
    folder: tempfile::TempDir,
}

impl Reader {
    pub fn new() -> Self {
        let (namespaces, package) = (Namespaces::boot(), unpacked_package());
        let folder = tempfile::Builder::new().prefix("donjon-test-").tempdir().unwrap();
        let mut install = namespaces.enter();
        install.args(["bash", "-ec", include_str!("install.sh")]);
        install.env("PATH", "/usr/sbin:/usr/bin").env("FOLDER", folder.path());
        Outcome::of(install.env("PACKAGE", package).env("BUILT", built("")), b"").ok();

        let mut shell = namespaces.enter();
        shell.args(["setpriv", "--reuid", "reader", "--regid", "reader", "--init-groups"]);
        // Only there to end a page that hangs.
        shell.args(["timeout", "--signal", "KILL", "900", "bash"]);
        shell.env("PATH", "/usr/local/bin:/usr/bin").env("LANG", "C.UTF-8");
        shell.env("HOME", folder.path().join("home")).env("FOLDER", folder.path());
        shell.env("SERVERS", tools().join("servers"));
        shell.env("IMAGES", container_image(""));
        let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let statuses = BufReader::new(shell.stdout.take().unwrap());
        let mut reader = Self { namespaces: Some(namespaces), shell, statuses, folder };
        reader.run(0, include_str!("shell.sh"), 0).unwrap();
        reader
    }

    pub fn follow(&mut self, page: &Page) -> Result<(), String> {
        let mut printed = String::new();
        for (line, step) in steps(page)? {
            let outcome = match step {
                Step::Run { script, status } => self.run(line, script, status),
                Step::Save { path, text } => {
                    self.run(line, &format!("save {path} <<'THE END'\n{text}THE END"), 0)
                }
                Step::Compare(shown) if matches(shown, &printed) => Ok(String::new()),
                Step::Compare(_) => Err(format!("the output differs; it was:\n{printed}")),
            };
            printed = outcome.map_err(|failure| format!("{}:{line}: {failure}", page.path))?;
        }
        Ok(())
    }

    /// Variables, the working directory and background jobs stay for the next script.
    pub fn run(&mut self, line: usize, script: &str, wanted: i32) -> Result<String, String> {
        let path = self.folder.path().join(line.to_string()).display().to_string();
        fs::write(&path, script).unwrap();
        let command = format!(". {path} </dev/null >{path}.out 2>{path}.err");
        let input = self.shell.stdin.as_mut().unwrap();
        match wanted {
            0 => writeln!(input, "set -eo pipefail; {command}; echo $?"),
            _ => writeln!(input, "set +e; (set -e; {command}); echo $?"),
        }
        .unwrap();

        let mut said = String::new();
        self.statuses.read_line(&mut said).unwrap();
        // A command that fails unexpectedly ends the shell.
        let status = said.trim().parse().ok().or_else(|| self.shell.wait().unwrap().code());
        let status = status.unwrap_or(-1);
        let read = |ending| fs::read(format!("{path}.{ending}")).unwrap_or_default();
        let [output, errors] =
            ["out", "err"].map(|it| String::from_utf8_lossy(&read(it)).into_owned());
        if status != wanted || said.is_empty() {
            return Err(format!("status {status}, not {wanted}, from\n{script}\n{output}{errors}"));
        }
        Ok(if wanted == 0 { output } else { errors })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // The system cannot end before its shell has been reaped.
        drop(self.shell.stdin.take());
        let _ = self.shell.wait();
        self.namespaces = None;
    }
}
