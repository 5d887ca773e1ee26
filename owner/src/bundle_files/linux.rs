//! The files that glibc and OpenSSL open by themselves, which no program names as a need.

use std::path::{Path, PathBuf};

use donjon_host::bundle::FileSource;
use donjon_local_files::names_in;

use super::BundleFiles;
use super::CA_BUNDLE;

/// The same for every owner. Each host name has a line to itself, so that it is its own canonical
/// name: Erlang makes node names of those.
const SETTINGS: [(&str, &str); 6] = [
    ("etc/group", "root:x:0:\ndonjon:x:1000:\nnogroup:x:65534:\n"),
    ("etc/hostname", "localhost.localdomain\n"),
    (
        "etc/hosts",
        "127.0.0.1 localhost\n127.0.0.1 localhost.localdomain\n\
         ::1 localhost\n::1 localhost.localdomain\n",
    ),
    (
        "etc/nsswitch.conf",
        "passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n",
    ),
    (
        "etc/passwd",
        "root:x:0:0::/:/bin/sh\ndonjon:x:1000:1000::/data:/bin/sh\n\
         nobody:x:65534:65534::/:/bin/sh\n",
    ),
    // Without `search`, glibc would also try each name under the host name's domain.
    ("etc/resolv.conf", "nameserver 100.127.255.1\nsearch .\n"),
];
/// Copied to the same paths. glibc has had both spellings of the locale.
const COPIED: [&str; 4] =
    ["etc/protocols", "etc/services", "usr/lib/locale/C.UTF-8", "usr/lib/locale/C.utf8"];
/// Before 2.34 these were not part of the C library.
const NAME_SERVICES: [&str; 2] = ["libnss_dns.so.2", "libnss_files.so.2"];
const TIME_ZONES: &str = "usr/share/zoneinfo";
/// What is left out of the time zones: the owner's own zone, and two more copies of all the others.
const UNWANTED_ZONES: [&str; 3] = ["localtime", "posix", "right"];

/// A folder of modules, which lies beside the library that opens them.
struct LoadedModules {
    library: &'static str,
    folder: &'static str,
    /// The variable that tells the library where the modules are.
    variable: &'static str,
}

/// These need only the C library and one another.
const CHARACTER_SETS: LoadedModules =
    LoadedModules { library: "libc.so.6", folder: "gconv", variable: "GCONV_PATH" };
const OPENSSL: [LoadedModules; 3] = [
    LoadedModules {
        library: "libcrypto.so.3",
        folder: "ossl-modules",
        variable: "OPENSSL_MODULES",
    },
    LoadedModules { library: "libcrypto.so.3", folder: "engines-3", variable: "OPENSSL_ENGINES" },
    LoadedModules {
        library: "libcrypto.so.1.1",
        folder: "engines-1.1",
        variable: "OPENSSL_ENGINES",
    },
];

impl BundleFiles {
    pub(super) fn add_settings(&mut self) {
        self.sources.extend(SETTINGS.map(|(place, text)| (place.into(), FileSource::text(text))));
    }

    /// A file that the owner's machine lacks is left out. The same programs run there without it.
    pub(super) fn add_system_files(&mut self) {
        COPIED.iter().for_each(|place| self.add_if_present(*place, Path::new("/").join(place)));
        for name in NAME_SERVICES.into_iter().chain(donjon_elf_deps::USUAL) {
            let _ = self.libraries.all_or_none(|libraries| libraries.add(name, &[], "glibc"));
        }
        self.add_time_zones();

        let mut environment = String::new();
        if let Some((place, folder)) = self.locate(&CHARACTER_SETS, &mut environment) {
            self.sources.insert(place, FileSource::Folder(folder));
        }
        for modules in &OPENSSL {
            if let Some((place, folder)) = self.locate(modules, &mut environment) {
                self.add_modules(&place, &folder);
            }
        }
        if self.libraries.paths().any(|(name, _)| name.starts_with("libcrypto.")) {
            self.add_certificate_authorities();
        }
        if self.sources.contains_key(CA_BUNDLE) {
            environment += &format!("SSL_CERT_FILE=/{CA_BUNDLE}\n");
        }
        self.sources.insert("etc/environment".into(), FileSource::text(environment));
    }

    fn add_time_zones(&mut self) {
        let folder = Path::new("/").join(TIME_ZONES);
        let names = names_in(&folder).unwrap_or_default();
        for name in names.iter().filter(|name| !UNWANTED_ZONES.contains(&name.as_str())) {
            self.add_if_present(format!("{TIME_ZONES}/{name}"), folder.join(name));
        }
    }

    /// The place of the modules in the tree, and their folder here.
    ///
    /// Under `/usr/lib` they keep their path, so a program finds them even with no environment.
    fn locate(
        &self,
        modules: &LoadedModules,
        environment: &mut String,
    ) -> Option<(String, PathBuf)> {
        let (_, library) = self.libraries.paths().find(|(name, _)| *name == modules.library)?;
        let beside = library.canonicalize().ok()?.with_file_name(modules.folder);
        // Where `/lib` is not a link to `/usr/lib`, the C library is in one and its modules in the
        // other.
        let under_usr = Path::new("/usr").join(beside.strip_prefix("/").ok()?);
        let folder = [beside, under_usr].into_iter().find(|folder| folder.is_dir())?;
        if let Ok(rest) = folder.strip_prefix("/usr/lib") {
            return Some((format!("usr/lib/{}", rest.display()), folder));
        }
        let place = format!("usr/lib/{}", modules.folder);
        *environment += &format!("{}=/{place}\n", modules.variable);
        Some((place, folder))
    }

    /// Leaves out those whose libraries are missing, which cannot be loaded here either.
    fn add_modules(&mut self, place: &str, folder: &Path) {
        for name in names_in(folder).unwrap_or_default().iter().filter(|it| it.ends_with(".so")) {
            let path = folder.join(name);
            if self.libraries.all_or_none(|libraries| libraries.add_needs_of(&path)).is_ok() {
                self.sources.insert(format!("{place}/{name}"), FileSource::File(path));
            }
        }
    }
}
