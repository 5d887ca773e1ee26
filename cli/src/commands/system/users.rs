//! Users and groups, through the system's own programs.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use donjon_protocol::identity::Name;

pub struct User {
    pub id: u32,
    pub group: u32,
}

impl User {
    pub fn find(name: &str) -> Result<Option<Self>> {
        let Some(numbers) = look_up("passwd", name)? else { return Ok(None) };
        let [id, group, ..] = numbers[..] else { return Ok(None) };
        ensure!(id != 0, "the user {name} is root; choose another --name");
        Ok(Some(Self { id, group }))
    }

    pub fn add_if_missing(name: &str, home: &Path) -> Result<()> {
        if Self::find(name)?.is_none() {
            let mut useradd = Command::new("/usr/sbin/useradd");
            useradd.args(["--system", "--user-group", "--shell", "/usr/sbin/nologin"]);
            useradd.args(["--comment", "Donjon key store", "--no-create-home", "--home-dir"]);
            output(useradd.arg(home).arg(name))?;
        }
        Ok(())
    }
}

pub struct Group {
    pub name: Name,
    pub id: u32,
}

impl Group {
    pub fn find(name: Name) -> Result<Self> {
        let id = look_up("group", name.as_str())?.and_then(|numbers| numbers.first().copied());
        let id = id.with_context(|| {
            format!("there is no group {name}; name that of the server's workers with --group")
        })?;
        Ok(Self { name, id })
    }
}

/// The numbers that follow an entry's name and password.
fn look_up(database: &str, name: &str) -> Result<Option<Vec<u32>>> {
    let found = Command::new("getent").args([database, name]).output();
    let found = found.context("cannot run getent")?;
    let entry = String::from_utf8_lossy(&found.stdout);
    let numbers = entry.split(':').skip(2).map_while(|field| field.parse().ok());
    Ok(found.status.success().then(|| numbers.collect()))
}

/// The output of a program, which has to succeed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let ended = command.stdin(Stdio::null()).output();
    let ended = ended.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "{program} failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&ended.stdout).trim().into())
}
