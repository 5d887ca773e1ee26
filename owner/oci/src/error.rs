//! Why an image is refused, and what to do about it.

use std::path::Path;
use std::{fmt, io};

use donjon_protocol::container::{ID_COUNT, MAX_LAYERS, MAX_SPEC, MAX_VOLUMES};
use donjon_protocol::crypto::Digest;
use donjon_protocol::text::{Escaped, Size};

use crate::compression::{FREE_EXPANSION, MAX_RATIO};
use crate::zstd::MAX_WINDOW;

pub type Result<T, E = Cause> = std::result::Result<T, E>;

const AGAIN: &str = "save or copy the image again";
const SAVE: &str = "`docker save -o image.tar NAME:TAG`";
const REBUILD: &str = "and build the image again";

/// The message names the file, the cause and the likely fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", Escaped(path))]
pub struct Error {
    path: String,
    cause: Cause,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Cause {
    #[error("cannot read it ({0}); check the path and its permissions")]
    Unreadable(Text),
    #[error("cannot read {0} ({1}); check its permissions, or {AGAIN}")]
    UnreadableFile(Text, Text),
    #[error("it is neither a file nor a folder; write the image to a file with {SAVE}")]
    NotStored,
    #[error("cannot write a temporary copy ({0}); set TMPDIR to a folder with room for it")]
    NoRoom(Text),
    #[error("it is truncated, damaged or not a tar archive ({0}); {AGAIN}")]
    Damaged(Text),
    #[error("{0} is truncated or damaged ({1}); {AGAIN}")]
    DamagedFile(Text, Text),
    #[error("it holds no container image; make one with {SAVE}, not with `docker export`")]
    NoImage,
    #[error(
        "it holds several images ({0}); save only one, with {SAVE} or `skopeo copy oci:FOLDER:TAG \
         oci-archive:image.tar`"
    )]
    SeveralImages(List),
    #[error(
        "it has no image for linux/amd64, only for {0}; build or pull it with \
         `--platform linux/amd64`, and save it again"
    )]
    OtherPlatforms(List),
    #[error(
        "its image for linux/amd64 is listed but missing; pull it with `--platform linux/amd64`, \
         and save it again"
    )]
    NotPulled,
    #[error("{0} is missing; {AGAIN}")]
    Missing(Text),
    #[error("{0} leads out of the image; {AGAIN}, with files in place of links")]
    Outside(Text),
    #[error("{0} leads through too many links; {AGAIN}, with files in place of links")]
    LinkLoop(Text),
    #[error("{0} is not a regular file; {AGAIN}")]
    NotRegular(Text),
    #[error("{0} does not match its digest; {AGAIN}")]
    WrongDigest(Text),
    #[error("the layer {0} does not match its diff_id in the image's configuration; {AGAIN}")]
    WrongDiffId(Text),
    #[error("{name} has {found} bytes instead of {named}; {AGAIN}")]
    WrongSize { name: Text, found: u64, named: u64 },
    #[error("it has {stored} layers, but its configuration names {named}; {AGAIN}")]
    LayerCount { stored: usize, named: usize },
    #[error("`{0}` is not a digest; {AGAIN}")]
    NotADigest(Text),
    #[error("it uses the hash {0}, and only sha256 is supported; build the image with sha256")]
    OtherHash(Text),
    #[error("the media type `{0}` is not supported; load the image into Docker, and use {SAVE}")]
    MediaType(Text),
    #[error("compression with {0} is not supported; use gzip, zstd or none")]
    OtherCompression(&'static str),
    #[error(
        "it needs a zstd window of {}, and the limit is {}; compress it without `--long`",
        Size(*.0), Size(MAX_WINDOW)
    )]
    LargeWindow(u64),
    #[error(
        "it expands to more than {MAX_RATIO} times its size plus {}; if you trust it, save it \
         without compression",
        Size(FREE_EXPANSION)
    )]
    Bomb,
    #[error("the layer {0}: {1}")]
    InLayer(Text, Box<Cause>),
    #[error("it has more than {0} {1}; save one image alone, with {SAVE}")]
    TooMany(usize, &'static str),
    #[error("{0} is larger than {limit}, which no real image needs; {AGAIN}", limit = Size(*.1))]
    TooLarge(Text, u64),
    #[error("it has {0} layers, and the limit is {MAX_LAYERS}; merge some steps, {REBUILD}")]
    TooManyLayers(usize),
    #[error("it has {0} volumes, and the limit is {MAX_VOLUMES}; merge some, {REBUILD}")]
    TooManyVolumes(usize),
    #[error(
        "its command, variables and other settings take more than {}; move some into files, \
         {REBUILD}",
        Size(MAX_SPEC as u64)
    )]
    LargeSpec,
    #[error("its USER `{0}` is out of range; use ids below {ID_COUNT}, {REBUILD}")]
    LargeId(Text),
    #[error("its {0} `{1}` is not valid; correct it, {REBUILD}")]
    Setting(&'static str, Text),
    #[error("it has no layer {0}; ask only for those that it names")]
    NoSuchLayer(Digest),
}

impl Cause {
    pub fn at(self, path: &Path) -> Error {
        Error { path: path.to_string_lossy().into_owned(), cause: self }
    }
}

/// A cause travels inside an I/O error through the readers of other crates.
impl From<Cause> for io::Error {
    fn from(cause: Cause) -> Self {
        Self::other(cause)
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Damaged(Text::of(error)))
    }
}

/// Text that may come from the image. It is cut short, and shown escaped.
#[derive(Clone, Debug)]
pub struct Text(String);

impl Text {
    pub fn of(text: impl ToString) -> Self {
        let mut text = text.to_string();
        if let Some((end, _)) = text.char_indices().nth(200) {
            text.replace_range(end.., "...");
        }
        Self(text)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.0).fmt(f)
    }
}

/// The first few of some texts, each once.
#[derive(Clone, Debug)]
pub struct List(Vec<Text>);

impl List {
    pub fn of(items: impl IntoIterator<Item = String>) -> Self {
        const SHOWN: usize = 12;
        let items = std::collections::BTreeSet::from_iter(items);
        let more = (items.len() > SHOWN).then(|| format!("and {} more", items.len() - SHOWN));
        Self(items.into_iter().take(SHOWN).chain(more).map(Text::of).collect())
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Text::to_string).collect::<Vec<_>>().join(", "))
    }
}
