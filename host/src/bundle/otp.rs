//! The runtime of the beam image: an installed OTP, or the ERTS that a release brings.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use donjon_home::{At, names_in};
use donjon_protocol::text::Escaped;

use super::libraries::Dynamic;
use super::{Libraries, PROGRAM, Source, Sources, Tree};
use crate::{Error, Result};

/// OTP 25.
const OLDEST_ERTS: u32 = 13;
/// These need a display or a helper program, or are for building.
const LEFT_OUT: [&str; 8] = [
    "common_test",
    "debugger",
    "dialyzer",
    "erl_interface",
    "jinterface",
    "observer",
    "odbc",
    "wx",
];
/// Where `public_key:cacerts_get/0` looks first.
const CA_BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";

pub struct Otp {
    pub root: PathBuf,
    pub erts: String,
}

/// What a release asks of its runtime. None of the release's own code is public.
pub struct ReleaseNeeds<'a> {
    pub erts: &'a str,
    /// Its `beam.smp`, if it has its own ERTS.
    pub emulator: Option<&'a [u8]>,
    /// The applications that it uses but does not hold, as `NAME-VERSION`.
    pub applications: &'a [String],
    /// Its shared objects, by path.
    pub objects: &'a [(String, Vec<u8>)],
}

/// The files of a runtime, but for the image.
pub struct Runtime {
    /// Such as `erts-13.1.5`.
    pub name: String,
    pub sources: Sources,
    pub libraries: Libraries,
}

impl Otp {
    /// `folder` is OTP's root, or the prefix that it was installed under.
    pub fn at(folder: &Path) -> Result<Self> {
        let roots = [folder.into(), folder.join("lib/erlang")];
        roots.into_iter().find_map(Self::rooted).ok_or_else(|| {
            Error::Unusable(format!(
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
        let on_path =
            crate::on_path("erl").into_iter().flat_map(|erl| Some(erl.ancestors().nth(2)?.into()));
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
            Error::Unusable(
                "no Erlang/OTP was found; install it, or name one with --runtime".into(),
            )
        })
    }

    fn lacks<'a>(&self, needs: &'a ReleaseNeeds) -> Option<&'a String> {
        needs.applications.iter().find(|name| !self.root.join("lib").join(name).exists())
    }
}

fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}

impl Runtime {
    /// `libraries` may come with folders to prefer.
    fn new(erts: &str, program: Source, libraries: Libraries) -> Result<Self> {
        if numbers(erts).first().is_none_or(|major| *major < OLDEST_ERTS) {
            let erts = Escaped(erts);
            return Err(Error::Unusable(format!("ERTS {erts} is too old; use OTP 25 or newer")));
        }
        let mut sources = Sources::from([(PROGRAM.into(), program)]);
        let authorities = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).or_else(|| {
            let usual = [Path::new("/").join(CA_BUNDLE), "/etc/pki/tls/certs/ca-bundle.crt".into()];
            usual.into_iter().find(|path| path.exists())
        });
        sources.extend(authorities.map(|path| (CA_BUNDLE.into(), Source::File(path))));
        Ok(Self { name: format!("erts-{erts}"), sources, libraries })
    }

    pub fn of_otp(otp: &Otp, libraries: Libraries) -> Result<Self> {
        let emulator = otp.root.join(format!("erts-{}/bin/beam.smp", otp.erts));
        let mut runtime = Self::new(&otp.erts, Source::File(emulator.clone()), libraries)?;
        runtime.libraries.add_needs_of(&emulator)?;

        let mut parts = vec!["bin/no_dot_erlang.boot".to_owned()];
        let releases = names_in(&otp.root.join("releases"))?;
        parts.extend(releases.iter().map(|release| format!("releases/{release}/OTP_VERSION")));
        for name in names_in(&otp.root.join("lib"))? {
            let wanted: &[&str] = match name.split('-').next().unwrap_or_default() {
                application if LEFT_OUT.contains(&application) => &[],
                // Its NIF is large, and only for callers outside.
                "donjon" => &["ebin"],
                _ => &["ebin", "include", "priv"],
            };
            parts.extend(wanted.iter().map(|part| format!("lib/{name}/{part}")));
        }
        for part in parts {
            let entries =
                walkdir::WalkDir::new(otp.root.join(&part)).follow_links(true).into_iter();
            let wanted = |entry: &walkdir::DirEntry| {
                entry.depth() != 1
                    || !["bin", "obj", "mibs"].iter().any(|it| entry.file_name() == *it)
            };
            for entry in
                entries.filter_entry(wanted).flatten().filter(|it| it.file_type().is_file())
            {
                let path = entry.into_path();
                if path.extension().is_some_and(|extension| extension == "so") {
                    runtime.libraries.add_needs_of(&path)?;
                }
                let name = path
                    .strip_prefix(&otp.root)
                    .map_err(std::io::Error::other)
                    .at("read", &path)?;
                runtime.sources.insert(format!("otp/{}", name.display()), Source::File(path));
            }
        }
        Ok(runtime)
    }

    /// The release's own ERTS, or else the installed OTP that it was built with.
    pub fn for_release(needs: &ReleaseNeeds, mut libraries: Libraries) -> Result<Self> {
        let mut same = Otp::installed().filter(|otp| otp.erts == needs.erts);
        let mut runtime = match needs.emulator {
            Some(emulator) => {
                // An ERTS that was copied out of a prefix, conda's say, needs that prefix's libraries.
                libraries
                    .preferred
                    .extend(same.next().and_then(|otp| Some(otp.root.parent()?.into())));
                let mut runtime =
                    Self::new(needs.erts, Source::Bytes(emulator.to_vec().into()), libraries)?;
                runtime.add_needs_of_bytes("the release's beam.smp", emulator)?;
                runtime
            }
            None => {
                let otp = same.find(|otp| otp.lacks(needs).is_none()).ok_or_else(|| {
                    Error::Unusable(format!(
                        "the release has no ERTS of its own, and no OTP with erts-{} and its \
                         applications was found; give --runtime that OTP's folder, or build the \
                         release with its ERTS",
                        Escaped(needs.erts)
                    ))
                })?;
                Self::of_otp(&otp, libraries)?
            }
        };
        runtime.add_needs_of_objects(needs)?;
        Ok(runtime)
    }

    pub fn add_needs_of_objects(&mut self, needs: &ReleaseNeeds) -> Result<()> {
        needs.libraries().iter().try_for_each(|(name, by)| self.libraries.add(name, &[], by))?;
        let mut objects = needs.native_objects();
        Ok(objects.try_for_each(|(path, it)| self.libraries.check_versions(&it, path))?)
    }

    pub fn add_needs_of_bytes(&mut self, name: &str, object: &[u8]) -> Result<()> {
        let object = Dynamic::read(Cursor::new(object), name)?;
        object.needed.iter().try_for_each(|library| self.libraries.add(library, &[], name))?;
        Ok(self.libraries.check_versions(&object, name)?)
    }
}

impl ReleaseNeeds<'_> {
    /// Packages often carry objects for other machines beside the one that is used.
    fn native_objects(&self) -> impl Iterator<Item = (&str, Dynamic)> {
        self.objects.iter().flat_map(|(path, it)| {
            Some((path.as_str(), Dynamic::read(Cursor::new(it), path).ok()?))
        })
    }

    /// Each system library that it needs, with the object that needs it.
    fn libraries(&self) -> Vec<(String, &str)> {
        let own = |library: &String| {
            self.objects.iter().any(|(it, _)| it.ends_with(&format!("/{library}")))
        };
        let all = self
            .native_objects()
            .flat_map(|(path, it)| it.needed.into_iter().map(move |name| (name, path)));
        all.filter(|(name, _)| !own(name)).collect()
    }

    /// Why the runtime of this name cannot run the release, if it cannot. Without the tree,
    /// only the ERTS is compared.
    pub fn objection(&self, runtime: &str, tree: Option<&Tree>) -> Option<String> {
        if runtime != format!("erts-{}", self.erts) {
            return Some(format!(
                "erts-{}, and the enclave has {}",
                Escaped(self.erts),
                Escaped(runtime)
            ));
        }
        let root = tree?.root();
        let applications = self.applications.iter().map(|name| (name.clone(), "otp/lib"));
        let libraries = self.libraries().into_iter().map(|(name, _)| (name, "lib"));
        let mut wanted = applications.chain(libraries);
        let missing = wanted.find(|(name, folder)| !root.join(folder).join(name).exists());
        missing.map(|(name, _)| format!("{}, which the enclave's runtime lacks", Escaped(&name)))
    }
}
