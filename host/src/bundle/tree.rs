//! The files of bundles, cached by the hash of their list.
//!
//! Hashing a runtime takes longer than booting it. So, as in git's index, a file whose inode, size
//! and times are unchanged is not read again. Only root can set a change time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use donjon_local_files::{At, Home};
use donjon_protocol::crypto::{Digest, Hasher};
use donjon_protocol::encoding::Stored;
use donjon_protocol::workload::check_path;
use minicbor::{Decode, Encode};

use super::sources::{self, FileSource, Links, Sources, survey, walk};
use crate::{Error, Result};

const MAX_FILES: usize = 20_000;
pub(super) const MAX_DEPTH: usize = 12;

pub type FileDigests = BTreeMap<String, Digest>;

#[derive(Encode, Decode)]
struct TreeIndex {
    #[n(0)]
    stamp: Digest,
    #[n(1)]
    files: FileDigests,
}

impl Stored for TreeIndex {
    const FORMAT: &'static str = "tree index";
}

#[derive(Clone)]
pub struct Trees {
    trees: PathBuf,
    /// A second folder in which to look for a tree.
    fallback: Option<PathBuf>,
    recipes: PathBuf,
}

#[derive(Clone)]
pub struct Tree {
    pub digest: Digest,
    folder: PathBuf,
}

impl Trees {
    pub fn new(home: &Home) -> Self {
        Self { trees: home.cache("trees"), fallback: None, recipes: home.cache("recipes") }
    }

    /// The trees of an owner's named enclaves, which outlast the cache. Those that 0.1.0 packed are
    /// still found in the cache.
    pub fn kept(home: &Home) -> Self {
        let cache = Self::new(home);
        Self { trees: home.trees(), fallback: Some(cache.trees), ..cache }
    }

    pub fn get(&self, digest: Digest) -> Option<Tree> {
        let folders = [&self.trees].into_iter().chain(&self.fallback);
        let folder = folders.map(|it| it.join(digest.to_string())).find(|it| it.exists())?;
        Some(Tree { digest, folder })
    }

    fn place(&self, digest: Digest) -> Tree {
        Tree { digest, folder: self.trees.join(digest.to_string()) }
    }

    pub fn remove(&self, digest: Digest) -> Result<()> {
        // It is renamed first, so that a half-deleted tree is never taken for a whole one.
        let bin = self.draft()?;
        let folder = self.place(digest).folder;
        donjon_local_files::if_present(fs::rename(&folder, bin.folder.path().join("old")))
            .at("remove", folder)?;
        Ok(())
    }

    /// Removes every tree but those in `kept`, and any drafts. No tree may be in the making
    /// meanwhile.
    pub fn retain(&self, kept: &BTreeSet<Digest>) -> Result<()> {
        for name in donjon_local_files::names_in(&self.trees)? {
            match hex::FromHex::from_hex(&name).map(Digest) {
                Ok(digest) if kept.contains(&digest) => {}
                Ok(digest) => self.remove(digest)?,
                Err(_) => donjon_local_files::remove_folder(&self.trees.join(name))?,
            }
        }
        Ok(())
    }

    /// The tree of these files, which is made unless it was made from them before.
    pub fn build(&self, sources: &Sources) -> Result<Tree> {
        let recipe = self.recipes.join(sources::stamp_of(sources)?.to_string());
        let known = fs::read(&recipe).ok().and_then(|digest| digest.try_into().ok());
        if let Some(tree) = known.map(|it| self.place(Digest(it))).filter(|it| it.folder.exists()) {
            return Ok(tree);
        }
        let mut draft = self.draft()?;
        for (name, source) in sources {
            draft.add_source(name, source)?;
        }
        let tree = draft.finish()?;
        donjon_local_files::replace(&recipe, &tree.digest.0)?;
        Ok(tree)
    }

    pub(super) fn draft(&self) -> Result<TreeDraft<'_>> {
        donjon_local_files::make_folder(&self.trees)?;
        let folder = tempfile::tempdir_in(&self.trees).at("write in", &self.trees)?;
        Ok(TreeDraft { trees: self, folder, files: FileDigests::new(), folders: BTreeSet::new() })
    }
}

impl Tree {
    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// The hash of each file as it is now.
    pub fn files(&self) -> Result<FileDigests> {
        let (stamp, names) = survey(&self.root())?;
        match donjon_local_files::load::<TreeIndex>(&self.folder.join("index")) {
            Ok(Some(index)) if index.stamp == stamp => Ok(index.files),
            _ => {
                let hash = |name: String| {
                    let path = self.root().join(&name);
                    let copied = File::open(&path).and_then(|it| copy(it, io::sink()));
                    Ok((name, copied.at("read", path)?.1))
                };
                let files = names.into_iter().map(hash).collect::<Result<FileDigests>>()?;
                // A cache that was copied has new inodes. If this fails, it is hashed again.
                let index = TreeIndex { stamp, files };
                let _ = donjon_local_files::save(&self.folder.join("index"), &index);
                Ok(index.files)
            }
        }
    }

    /// Whether its files are still those that it is named after.
    pub fn is_whole(&self) -> bool {
        self.files().is_ok_and(|files| Self::digest_of(&files) == self.digest)
    }

    /// Makes it outlast a power cut, so that an enclave can resume from it unattended.
    pub fn sync(&self) -> Result<()> {
        let done = self.folder.join("synced");
        if !done.exists() {
            for entry in walkdir::WalkDir::new(&self.folder).into_iter().flatten() {
                File::open(entry.path()).and_then(|it| it.sync_all()).at("sync", entry.path())?;
            }
            donjon_local_files::replace(&done, &[])?;
        }
        Ok(())
    }

    /// The space that it takes, counting a block for each file and folder.
    pub fn size(&self) -> u64 {
        let entries = walkdir::WalkDir::new(self.root()).into_iter().flatten();
        entries.flat_map(|entry| entry.metadata()).map(|it| it.len() + 4096).sum()
    }

    pub fn digest_of(files: &FileDigests) -> Digest {
        Digest::labelled("donjon tree 1", files)
    }
}

pub(super) struct TreeDraft<'a> {
    trees: &'a Trees,
    folder: tempfile::TempDir,
    files: FileDigests,
    folders: BTreeSet<Digest>,
}

impl TreeDraft<'_> {
    /// Gives the file's size.
    pub fn add(&mut self, name: &str, contents: &mut dyn Read) -> Result<u64> {
        check_path(name)?;
        // Folders count against the limit too: each takes a block of the disk, but costs an upload
        // next to nothing.
        let folders: Vec<_> = name.match_indices('/').map(|(end, _)| &name[..end]).collect();
        self.folders.extend(folders.iter().take(MAX_DEPTH).map(|it| Digest::of(it.as_bytes())));
        if self.files.len() + self.folders.len() >= MAX_FILES || folders.len() > MAX_DEPTH {
            let limits = format!("{MAX_FILES} files and folders, {MAX_DEPTH} deep");
            return Err(Error::Unusable(format!("a bundle may have {limits}")));
        }
        let path = self.folder.path().join("root").join(name);
        donjon_local_files::make_folder(path.parent().expect("it is under root"))?;
        let file = File::options().write(true).create_new(true).mode(0o500).open(&path);
        let (size, digest) = file.and_then(|file| copy(contents, file)).at("unpack", name)?;
        self.files.insert(name.into(), digest);
        Ok(size)
    }

    fn add_source(&mut self, name: &str, source: &FileSource) -> Result<()> {
        match source {
            FileSource::Bytes(bytes) => self.add(name, &mut &bytes[..]).map(drop),
            FileSource::Carried(_, bytes) => self.add(name, &mut &bytes[..]).map(drop),
            FileSource::File(path) => {
                self.add(name, &mut File::open(path).at("read", path)?).map(drop)
            }
            FileSource::Folder(path) => {
                let mut files = Vec::new();
                walk(path, Links::Follow, &mut |file, _| files.push(file.to_owned()))?;
                files.iter().try_for_each(|file| {
                    self.add_source(&format!("{name}/{file}"), &FileSource::File(path.join(file)))
                })
            }
        }
    }

    pub fn finish(self) -> Result<Tree> {
        let tree = self.trees.place(Tree::digest_of(&self.files));
        // A tree that is there already may have been changed since. This one is known to be good.
        if tree.folder.exists() {
            if tree.files().is_ok_and(|files| files == self.files) {
                return Ok(tree);
            }
            self.trees.remove(tree.digest)?;
        }
        let index =
            TreeIndex { stamp: survey(&self.folder.path().join("root"))?.0, files: self.files };
        donjon_local_files::save(&self.folder.path().join("index"), &index)?;
        match fs::rename(&self.folder, &tree.folder) {
            // Another process has made the same tree meanwhile.
            Err(_) if tree.folder.exists() => Ok(tree),
            renamed => Ok(renamed.map(|()| tree.clone()).at("make", &tree.folder)?),
        }
    }
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<(u64, Digest)> {
    let (mut size, mut hasher, mut buffer) = (0, Hasher::default(), vec![0; 64 << 10]);
    while let length @ 1.. = from.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
        size += length as u64;
    }
    Ok((size, hasher.finish()))
}
