//! Finds the installations of Erlang/OTP on the owner's machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use donjon_local_files::names_in;
use donjon_protocol::text::Escaped;

pub struct Otp {
    pub root: PathBuf,
    pub erts: String,
}

impl Otp {
    /// `folder` is OTP's root, or the prefix that it was installed under.
    pub fn at(folder: &Path) -> Result<Self> {
        let roots = [folder.into(), folder.join("lib/erlang")];
        roots.into_iter().find_map(Self::rooted).ok_or_else(|| {
            Error::msg(format!(
                "{} has no erts-*/bin/beam.smp; give the folder that `code:root_dir()` names, \
                 or a release's .tar.gz",
                Escaped(&folder.to_string_lossy())
            ))
        })
    }

    fn rooted(root: PathBuf) -> Option<Self> {
        let names = names_in(&root).ok()?;
        let versions = names.iter().filter_map(|name| name.strip_prefix("erts-"));
        let versions =
            versions.filter(|erts| root.join(format!("erts-{erts}/bin/beam.smp")).exists());
        let erts = versions.max_by_key(|erts| numbers(erts))?.to_owned();
        Some(Self { root: root.canonicalize().ok()?, erts })
    }

    /// Those on `PATH` first, then the system's and those of asdf and mise.
    pub fn installed() -> impl Iterator<Item = Self> {
        let on_path = donjon_host::on_path("erl")
            .into_iter()
            .flat_map(|erl| Some(erl.ancestors().nth(2)?.into()));
        let system =
            ["/usr/local/lib/erlang", "/usr/lib/erlang", "/usr/lib64/erlang"].map(PathBuf::from);
        let managers = [".asdf/installs/erlang", ".local/share/mise/installs/erlang"];
        let managed = managers.into_iter().flat_map(|folder| {
            let folder = std::env::home_dir().unwrap_or_default().join(folder);
            names_in(&folder).unwrap_or_default().into_iter().rev().map(move |it| folder.join(it))
        });
        let mut seen = BTreeSet::new();
        let found =
            on_path.chain(system).chain(managed).flat_map(|folder: PathBuf| Self::at(&folder));
        found.filter(move |otp| seen.insert(otp.root.clone()))
    }

    pub fn usual() -> Result<Self> {
        Self::installed().next().ok_or_else(|| {
            Error::msg("no Erlang/OTP was found; install it, or name one with --runtime")
        })
    }

    /// `applications` are given as `NAME-VERSION`.
    pub(super) fn has(&self, applications: &[String]) -> bool {
        applications.iter().all(|name| self.root.join("lib").join(name).exists())
    }
}

pub(super) fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}
