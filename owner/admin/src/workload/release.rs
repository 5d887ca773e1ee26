//! A release's tarball, from `rebar3 tar` or `mix release`.
//!
//! It is read twice, and never held whole: once to check it and learn what it needs, once to send.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use donjon_elf_deps::{ELF_MAGIC, Interpreter, MAX_FIRST_LINE};
use donjon_local_files::MAX_TEXT;
use donjon_protocol::session::CHUNK;
use donjon_protocol::text::{Escaped, Size};
use donjon_protocol::workload::{Area, MAX_ENTRIES, Part, check_path};
use donjon_session::{Error, Result};

use super::archive::{damaged, each_entry};
use super::{Sink, too_large};

const START_DATA: &str = "releases/start_erl.data";
/// ERTS, programs and shared objects are held in memory, to learn what they need.
const MAX_HELD: u64 = 2 << 30;

pub struct ReleaseArchive {
    path: PathBuf,
    pub name: String,
    /// The entries that are sent, by their position, with their paths in the release.
    sent: BTreeMap<usize, String>,
    aliases: BTreeMap<String, String>,
    pub(super) size: u64,
    pub erts: String,
    /// Its `beam.smp`, if it has its own ERTS.
    pub emulator: Option<Vec<u8>>,
    /// The other programs of its own ERTS, by name.
    pub erts_programs: BTreeMap<String, Vec<u8>>,
    /// The applications that it uses but does not hold, as `NAME-VERSION`.
    pub borrowed: Vec<String>,
    pub objects: Vec<(String, Vec<u8>)>,
    /// Its other ELF files, such as port programs.
    pub programs: Vec<(String, Vec<u8>)>,
    /// Its executable scripts.
    pub scripts: Vec<(String, Interpreter)>,
    /// Whether its `env.sh` has commands.
    pub has_shell_hook: bool,
    /// Whether it has a start script, or at least a boot script.
    pub can_start: bool,
}

enum Found {
    File { position: usize, size: u64, bytes: Option<Vec<u8>>, interpreter: Option<Interpreter> },
    Link(String),
}

impl ReleaseArchive {
    pub fn scan(path: &Path, limit: u64) -> Result<Self> {
        let unusable = |problem: String| {
            Error::Input(format!("{}: {problem}", Escaped(&path.to_string_lossy())))
        };
        let found = list(path, limit)?;
        // People also tar the release's folder rather than its contents.
        let prefix =
            found.keys().filter_map(|name| name.strip_suffix(START_DATA)).min_by_key(|it| it.len());
        let prefix = prefix.map(str::to_owned).ok_or_else(|| {
            unusable(format!("it has no {START_DATA}; make it with `rebar3 tar`, or `mix release` with the :tar step"))
        })?;
        let within = |name: &str| name.strip_prefix(&prefix).map(str::to_owned);
        let found: BTreeMap<_, _> =
            found.into_iter().filter_map(|(name, it)| Some((within(&name)?, it))).collect();
        let text = |found: &Found| match found {
            Found::File { bytes: Some(bytes), .. } => String::from_utf8_lossy(bytes).into_owned(),
            _ => String::new(),
        };

        let versions = text(&found[START_DATA]);
        let [erts, version] = versions.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(unusable(format!("its {START_DATA} does not hold two versions")));
        };
        let folder = format!("releases/{version}/");
        let description =
            found.iter().find(|(name, _)| name.starts_with(&folder) && name.ends_with(".rel"));
        let description =
            description.ok_or_else(|| unusable(format!("it has no {}*.rel", Escaped(&folder))))?;
        let name = description.0[folder.len()..].trim_end_matches(".rel").to_owned();
        let mut borrowed = applications(&text(description.1));
        borrowed.retain(|application| {
            let folder = format!("lib/{application}");
            !found.keys().any(|name| {
                name.strip_prefix(&folder).is_some_and(|it| it.is_empty() || it.starts_with('/'))
            })
        });
        let hook = found.get(&format!("{folder}env.sh")).map(text).unwrap_or_default();
        let has_shell_hook =
            hook.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'));

        let can_start = found.contains_key(&format!("bin/{name}"))
            || found.keys().any(|name| name.starts_with(&folder) && name.ends_with(".boot"));

        let mut erts_programs = files_in(&format!("erts-{erts}/bin/"), &found, &prefix)
            .ok_or_else(|| unusable(format!("its ERTS is larger than {}", Size(MAX_HELD))))?;
        let (sent, aliases, objects, programs, scripts) = Default::default();
        let mut release = Self {
            path: path.into(),
            name,
            sent,
            aliases,
            size: 0,
            erts: erts.to_owned(),
            emulator: erts_programs.remove("beam.smp"),
            erts_programs,
            borrowed,
            objects,
            programs,
            scripts,
            has_shell_hook,
            can_start,
        };
        // ERTS is public, and travels in the bundle.
        for (name, found) in found.into_iter().filter(|(name, _)| !name.starts_with("erts-")) {
            match found {
                Found::File { position, size, bytes, interpreter } => {
                    match bytes {
                        Some(it) if is_object(&name) => release.objects.push((name.clone(), it)),
                        Some(it) if it.starts_with(ELF_MAGIC) => {
                            release.programs.push((name.clone(), it));
                        }
                        _ => {}
                    }
                    release.scripts.extend(interpreter.map(|it| (name.clone(), it)));
                    release.size += size;
                    release.sent.insert(position, name);
                }
                Found::Link(target) => {
                    let target = within(&target).ok_or_else(|| unusable(escapes(&name)))?;
                    release.aliases.insert(name, target);
                }
            }
        }
        Ok(release)
    }

    pub(super) fn each_part(&self, sink: Sink) -> Result<()> {
        each_entry(&self.path, |position, entry| {
            let Some(name) = self.sent.get(&position) else { return Ok(()) };
            sink(Part::File(Area::Release, name.clone()))?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK.min(entry.size() as usize));
                match entry
                    .take(CHUNK as u64)
                    .read_to_end(&mut chunk)
                    .map_err(|it| damaged(&self.path, &it))?
                {
                    0 => return Ok(()),
                    _ => sink(Part::Data(chunk.into()))?,
                }
            }
        })?;
        self.aliases
            .iter()
            .try_for_each(|(name, target)| sink(Part::Alias(name.clone(), target.clone())))
    }
}

/// The files in `folder` that were read into memory. A link counts as a copy of its target. Gives
/// `None` if that makes too much to hold.
fn files_in(
    folder: &str,
    found: &BTreeMap<String, Found>,
    prefix: &str,
) -> Option<BTreeMap<String, Vec<u8>>> {
    let files = found.iter().filter_map(|(path, entry)| {
        let name = path.strip_prefix(folder).filter(|name| !name.contains('/'))?;
        let target = match entry {
            Found::Link(target) => found.get(target.strip_prefix(prefix)?)?,
            Found::File { .. } => entry,
        };
        let Found::File { bytes: Some(bytes), .. } = target else { return None };
        Some((name, bytes))
    });
    let size: u64 = files.clone().map(|(_, bytes)| bytes.len() as u64).sum();
    (size <= MAX_HELD).then(|| files.map(|(name, bytes)| (name.into(), bytes.clone())).collect())
}

/// Of two entries with one name the later counts, as when tar unpacks them.
fn list(path: &Path, limit: u64) -> Result<BTreeMap<String, Found>> {
    let unusable =
        |problem: String| Error::Input(format!("{}: {problem}", Escaped(&path.to_string_lossy())));
    let (mut found, mut total, mut held) = (BTreeMap::new(), 0u64, 0);
    each_entry(path, |position, entry| {
        let written = String::from_utf8(entry.path_bytes().into());
        let written = written.map_err(|_| unusable("a file's name in it is not UTF-8".into()))?;
        let kind = entry.header().entry_type();
        let name = resolve("", &written).filter(|_| !written.split('/').any(|step| step == ".."));
        let name = name.ok_or_else(|| unusable(escapes(&written)))?;
        if position >= MAX_ENTRIES {
            return Err(unusable(format!("it has more than {MAX_ENTRIES} files")));
        }
        if kind.is_symlink() || kind.is_hard_link() {
            let target =
                String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
            let folder =
                if kind.is_symlink() { name.rsplit_once('/').unwrap_or_default().0 } else { "" };
            let target = resolve(folder, &target).ok_or_else(|| unusable(escapes(&name)))?;
            [&name, &target]
                .into_iter()
                .filter(|it| !it.is_empty())
                .try_for_each(|it| check_path(it))?;
            found.insert(name, Found::Link(target));
        } else if kind.is_file() || kind.is_gnu_sparse() {
            check_path(&name)?;
            let size = entry.size();
            // An ERTS is not sent, so it has an allowance of its own.
            total = total.saturating_add(size);
            if total > limit.saturating_add(256 << 20) {
                return Err(too_large(path, limit));
            }
            let is_text = [START_DATA, ".rel", "/env.sh"].iter().any(|it| name.ends_with(it));
            let mut start = Vec::new();
            let read = entry.take(MAX_FIRST_LINE as u64).read_to_end(&mut start);
            read.map_err(|it| damaged(path, &it))?;
            let is_executable = entry.header().mode().is_ok_and(|mode| mode & 0o111 != 0);
            let interpreter = Interpreter::of(&start).filter(|_| is_executable);
            let is_native = start.starts_with(ELF_MAGIC) || is_object(&name) || is_of_erts(&name);
            let is_read = is_native || is_text && size <= MAX_TEXT;
            held += if is_read { size } else { 0 };
            if held > MAX_HELD {
                let most = Size(MAX_HELD);
                return Err(unusable(format!("its native code is larger than {most}")));
            }
            let mut bytes = is_read.then_some(start);
            bytes
                .iter_mut()
                .try_for_each(|it| entry.read_to_end(it).map(drop))
                .map_err(|it| damaged(path, &it))?;
            found.insert(name, Found::File { position, size, bytes, interpreter });
        }
        Ok(())
    })?;
    Ok(found)
}

fn escapes(name: &str) -> String {
    format!(
        "`{}` leads out of the release; build it with its files copied in (not in dev mode)",
        Escaped(name)
    )
}

/// Whether it is `erts-VERSION/bin/NAME`, in whatever folder.
fn is_of_erts(name: &str) -> bool {
    let mut folders = name.rsplit('/').skip(1);
    folders.next() == Some("bin") && folders.next().is_some_and(|it| it.starts_with("erts-"))
}

fn is_object(name: &str) -> bool {
    name.ends_with(".so") || name.contains(".so.")
}

/// Resolves `path` within `folder` to a path from the archive's top. Gives `None` if it leads out
/// of the archive.
fn resolve(folder: &str, path: &str) -> Option<String> {
    let mut steps = Vec::new();
    for step in folder.split('/').chain(path.split('/')) {
        match step {
            "" | "." => {}
            ".." => _ = steps.pop()?,
            step => steps.push(step),
        }
    }
    (!path.starts_with('/')).then(|| steps.join("/"))
}

/// The `{name, "version"` pairs of a `.rel` file, but for ERTS.
fn applications(description: &str) -> Vec<String> {
    let code: String = description
        .lines()
        .flat_map(|line| line.split('%').next())
        .flat_map(str::split_whitespace)
        .collect();
    let pairs = code.split('{').filter_map(|tuple| {
        let (name, rest) = tuple.split_once(",\"")?;
        let (name, version) = (name.trim_matches('\''), rest.split_once('"')?.0);
        (!name.starts_with('"') && name != "erts").then(|| format!("{name}-{version}"))
    });
    pairs.collect()
}
