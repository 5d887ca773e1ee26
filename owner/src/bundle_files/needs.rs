//! What a release asks of its bundle. None of the release's own code is public.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::path::Path;

use anyhow::Result;
use donjon_elf_deps::Dynamic;
use donjon_elf_deps::Interpreter;
use donjon_host::bundle::{Libraries, Tree};
use donjon_protocol::text::Escaped;

use super::BundleFiles;
use super::programs::{is_in_bin, without_interpreter};

/// Each with its path in the release.
type ElfFiles = [(String, Vec<u8>)];

pub struct ReleaseNeeds<'a> {
    pub erts: &'a str,
    /// Its `beam.smp`, if it has its own ERTS.
    pub emulator: Option<&'a [u8]>,
    /// The other programs of that ERTS, by name.
    pub erts_programs: &'a BTreeMap<String, Vec<u8>>,
    /// The applications that it uses but does not hold, as `NAME-VERSION`.
    pub applications: &'a [String],
    /// Its shared objects.
    pub objects: &'a ElfFiles,
    /// Its other ELF files, such as port programs.
    pub programs: &'a ElfFiles,
    pub scripts: &'a [(String, Interpreter)],
}

/// What a bundle does not have for a release.
#[derive(Default)]
pub struct Lacks {
    /// What it must be packed again with, before it can run the release.
    pub objection: Option<String>,
    /// The release's programs that cannot start. Packages carry many that are never used.
    pub warnings: Vec<String>,
}

/// Packages often carry files for other machines beside the one that is used.
fn native(files: &ElfFiles) -> impl Iterator<Item = (&str, Dynamic)> {
    files.iter().flat_map(|(path, it)| Some((&**path, Dynamic::read(Cursor::new(it), path).ok()?)))
}

impl ReleaseNeeds<'_> {
    /// Each system library that `files` need, with the file that needs it.
    fn libraries<'a>(&self, files: &'a ElfFiles) -> Vec<(String, &'a str)> {
        let own = |library: &String| {
            self.objects.iter().any(|(it, _)| it.ends_with(&format!("/{library}")))
        };
        let all = native(files)
            .flat_map(|(path, it)| it.needed.into_iter().map(move |name| (name, path)));
        all.filter(|(name, _)| !own(name)).collect()
    }

    /// `runtime` is the name of the bundle's runtime. Without the tree, only the ERTS is compared.
    pub fn lacks(&self, runtime: &str, tree: Option<&Tree>) -> Lacks {
        if runtime != format!("erts-{}", self.erts) {
            let (erts, runtime) = (Escaped(self.erts), Escaped(runtime));
            let objection = Some(format!("erts-{erts}, and the enclave has {runtime}"));
            return Lacks { objection, ..Lacks::default() };
        }
        let Some(root) = tree.map(Tree::root) else { return Lacks::default() };
        let has = |folder: &str, name: &str| root.join(folder).join(name).exists();
        let mut missing: Vec<_> =
            self.applications.iter().filter(|name| !has("otp/lib", name)).cloned().collect();
        let libraries = self.libraries(self.objects).into_iter().map(|(name, _)| name);
        missing.extend(libraries.filter(|name| !has("lib", name)));

        let mut warnings = Vec::new();
        // A bundle without a shell starts no programs.
        if has("bin", "sh") {
            let libraries = self.libraries(self.programs).into_iter();
            for (name, program) in libraries.filter(|(name, _)| !has("lib", name)) {
                match Libraries::default().add(&name, &[], program) {
                    Ok(()) => missing.push(name),
                    Err(why) => warnings.push(why.to_string()),
                }
            }
            warnings.extend(self.scripts_that_cannot_start(&root.join("bin")));
        }
        let objection = missing
            .first()
            .map(|name| format!("{}, which the enclave's runtime lacks", Escaped(name)));
        Lacks { objection, warnings }
    }

    /// One warning for each missing interpreter.
    fn scripts_that_cannot_start(&self, bin: &Path) -> impl Iterator<Item = String> {
        let mut seen = BTreeSet::new();
        let scripts = self.scripts.iter().filter(move |(_, it)| {
            seen.insert((&it.path, &it.name)) && !(is_in_bin(it) && bin.join(&it.name).exists())
        });
        scripts.map(|(path, interpreter)| without_interpreter(path, interpreter))
    }
}

impl BundleFiles {
    /// Adds the libraries of its native code, and the interpreters of its scripts.
    pub fn add_needs_of_release(&mut self, needs: &ReleaseNeeds) -> Result<()> {
        let libraries = needs.libraries(needs.objects);
        libraries.iter().try_for_each(|(name, by)| self.libraries.add(name, &[], by))?;
        native(needs.objects)
            .try_for_each(|(path, it)| self.libraries.check_versions(&it, path))?;
        if self.starts_programs {
            // What this machine cannot give is among the warnings of `ReleaseNeeds::lacks`.
            for (name, by) in needs.libraries(needs.programs) {
                let _ = self.libraries.all_or_none(|libraries| libraries.add(&name, &[], by));
            }
            for (_, interpreter) in needs.scripts {
                let _ = self.add_interpreter(interpreter);
            }
        }
        Ok(())
    }
}
