//! The runtime of the beam image: an installed OTP, or the ERTS that a release brings.

use std::path::Path;

use anyhow::{Error, Result};
use donjon_elf_deps::ELF_MAGIC;
use donjon_host::bundle::{FileSource, PROGRAM};
use donjon_local_files::{At, names_in};
use donjon_protocol::text::Escaped;

use super::otp::numbers;
use super::programs::is_elf;
use super::{BundleFiles, Otp, ReleaseNeeds};

/// The ERTS of OTP 25.
const OLDEST_ERTS: u32 = 13;
/// These need a display or a database's drivers, or are for building.
const LEFT_OUT: [&str; 7] =
    ["debugger", "dialyzer", "erl_interface", "jinterface", "observer", "odbc", "wx"];
/// The programs of ERTS that an installation puts on `PATH`. `COMMANDS` work only with OTP's boot
/// scripts.
const COMMANDS: [&str; 4] = ["ct_run", "erl", "erlc", "escript"];
const NODELESS_COMMANDS: [&str; 4] = ["epmd", "erl_call", "run_erl", "to_erl"];
/// An installed `erl` has its root's path written into it. This one works the root out from its own
/// path, so it serves both in `/otp` and in a release.
const ERL: &str = r#"#!/bin/sh
BINDIR=$(CDPATH= cd "${0%/*}" && pwd)
export ROOTDIR="${ERL_ROOTDIR:-${BINDIR%/*/*}}" BINDIR EMU=beam PROGNAME=erl
exec "$BINDIR/erlexec" "$@"
"#;

impl BundleFiles {
    /// Gives the runtime's name, such as `erts-13.1.5`.
    pub fn add_otp(&mut self, otp: &Otp) -> Result<String> {
        let runtime = runtime_name(&otp.erts)?;
        let folder = otp.root.join(&runtime).join("bin");
        // The emulator is first, so that it gets the libraries that it was built with.
        self.libraries.add_needs_of(&folder.join("beam.smp"))?;
        for name in names_in(&folder)? {
            if let Some(place) = self.place_of_erts_program(&runtime, &name) {
                self.add_file_with_needs(place, &folder.join(name))?;
            }
        }
        self.add_applications(otp)?;
        self.complete_runtime(&runtime)?;
        Ok(runtime)
    }

    /// The release's own ERTS, or else the installed OTP that it was built with. Gives its name.
    pub fn add_runtime_for(&mut self, needs: &ReleaseNeeds) -> Result<String> {
        let mut same = Otp::installed().filter(|otp| otp.erts == needs.erts);
        let runtime = match needs.emulator {
            Some(emulator) => self.add_own_erts(needs, emulator, same.next())?,
            None => {
                self.add_otp(&same.find(|otp| otp.has(needs.applications)).ok_or_else(|| {
                    Error::msg(format!(
                        "the release has no ERTS of its own, and no OTP with erts-{} and its \
                     applications was found; give --runtime that OTP's folder, or build the \
                     release with its ERTS",
                        Escaped(needs.erts)
                    ))
                })?)?
            }
        };
        self.add_needs_of_release(needs)?;
        Ok(runtime)
    }

    /// `origin` is an installed OTP with the same version of ERTS.
    fn add_own_erts(
        &mut self,
        needs: &ReleaseNeeds,
        emulator: &[u8],
        origin: Option<Otp>,
    ) -> Result<String> {
        let runtime = runtime_name(needs.erts)?;
        // An ERTS that was copied out of a prefix, conda's say, needs that prefix's libraries.
        let prefix = origin.as_ref().and_then(|otp| otp.root.parent());
        self.libraries.preferred.extend(prefix.map(Into::into));
        let others = needs.erts_programs.iter().map(|(name, it)| (name.as_str(), &it[..]));
        for (name, bytes) in [("beam.smp", emulator)].into_iter().chain(others) {
            let Some(place) = self.place_of_erts_program(&runtime, name) else { continue };
            if name == "beam.smp" || bytes.starts_with(ELF_MAGIC) {
                self.add_needs_of_bytes(&format!("the release's {name}"), bytes)?;
            }
            self.sources.insert(place, FileSource::Bytes(bytes.to_vec().into()));
        }
        // A release seldom has the compiler and the headers, which a deployed source file needs.
        if let Some(otp) = origin.filter(|_| self.starts_programs) {
            self.add_applications(&otp)?;
        }
        self.complete_runtime(&runtime)?;
        Ok(runtime)
    }

    fn place_of_erts_program(&self, runtime: &str, name: &str) -> Option<String> {
        // These name the folder that OTP was installed in, or are templates for those that do.
        let is_bound = name == "erl" || name == "start" || name.ends_with(".src");
        match self.starts_programs {
            true => (!is_bound).then(|| format!("otp/{runtime}/bin/{name}")),
            false => (name == "beam.smp").then(|| PROGRAM.into()),
        }
    }

    fn add_file_with_needs(&mut self, place: String, path: &Path) -> Result<()> {
        if is_elf(path) {
            self.libraries.add_needs_of(path)?;
        }
        self.add_if_present(place, path);
        Ok(())
    }

    /// Adds OTP's applications, and its boot scripts.
    fn add_applications(&mut self, otp: &Otp) -> Result<()> {
        let mut parts = vec!["bin/no_dot_erlang.boot".to_owned()];
        for release in names_in(&otp.root.join("releases"))? {
            let folder = format!("releases/{release}");
            match self.starts_programs {
                // It names the folder that OTP was installed in.
                true if release == "RELEASES" => {}
                true => parts.push(folder),
                false => parts.push(folder + "/OTP_VERSION"),
            }
        }
        if self.starts_programs {
            parts.extend(["start", "start_clean", "start_sasl"].map(|it| format!("bin/{it}.boot")));
        }
        for name in names_in(&otp.root.join("lib"))? {
            match name.split('-').next().unwrap_or_default() {
                application if LEFT_OUT.contains(&application) => {}
                "common_test" if !self.starts_programs => {}
                // Its NIF is large, and only for callers outside.
                "donjon" => parts.push(format!("lib/{name}/ebin")),
                _ => {
                    parts.extend(["ebin", "include"].map(|part| format!("lib/{name}/{part}")));
                    self.add_private_files(otp, &format!("lib/{name}/priv"))?;
                }
            }
        }
        parts.iter().for_each(|it| self.add_if_present(format!("otp/{it}"), otp.root.join(it)));
        Ok(())
    }

    /// An application's `priv`, where its NIFs and port programs are.
    fn add_private_files(&mut self, otp: &Otp, folder: &str) -> Result<()> {
        let unwanted: &[&str] =
            if self.starts_programs { &["obj", "mibs"] } else { &["obj", "mibs", "bin"] };
        let is_wanted = |entry: &walkdir::DirEntry| {
            entry.depth() != 1 || !unwanted.iter().any(|it| entry.file_name() == *it)
        };
        let entries = walkdir::WalkDir::new(otp.root.join(folder)).follow_links(true);
        let entries = entries.sort_by_file_name().into_iter().filter_entry(is_wanted).flatten();
        for path in entries.filter(|it| it.file_type().is_file()).map(|it| it.into_path()) {
            let is_program = path.parent().is_some_and(|it| it.ends_with("bin")) && is_elf(&path);
            if is_program || path.extension().is_some_and(|extension| extension == "so") {
                self.libraries.add_needs_of(&path)?;
            }
            let name = path.strip_prefix(&otp.root).map_err(std::io::Error::other);
            let place = format!("otp/{}", name.at("read", &path)?.display());
            self.sources.insert(place, FileSource::File(path));
        }
        Ok(())
    }

    fn complete_runtime(&mut self, runtime: &str) -> Result<()> {
        self.add_certificate_authorities();
        if !self.starts_programs {
            return Ok(());
        }
        let folder = format!("otp/{runtime}/bin");
        self.sources.insert(format!("{folder}/erl"), FileSource::text(ERL));
        let can_boot = self.sources.contains_key("otp/bin/no_dot_erlang.boot");
        for name in NODELESS_COMMANDS.into_iter().chain(COMMANDS.into_iter().filter(|_| can_boot)) {
            if self.sources.contains_key(&format!("{folder}/{name}")) {
                let script = FileSource::text(format!("#!/bin/sh\nexec /{folder}/{name} \"$@\"\n"));
                self.sources.insert(format!("otp/bin/{name}"), script.clone());
                self.sources.insert(format!("bin/{name}"), script);
            }
        }
        self.add_utilities()
    }
}

fn runtime_name(erts: &str) -> Result<String> {
    let unusable = |why: &str| Err(Error::msg(format!("ERTS {} {why}", Escaped(erts))));
    if numbers(erts).first().is_none_or(|major| *major < OLDEST_ERTS) {
        return unusable("is too old; use OTP 25 or newer");
    }
    // It becomes part of paths and of scripts.
    if !erts.chars().all(|c| c.is_ascii_alphanumeric() || ".-_+".contains(c)) {
        return unusable("is not a version; build the release again");
    }
    Ok(format!("erts-{erts}"))
}
