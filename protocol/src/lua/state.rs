//! A Lua program's globals as a graph, and the owner's commands about them.

use minicbor::{Decode, Encode};

use crate::encoding::Bytes;

#[derive(Encode, Decode)]
pub enum GlobalsCommand {
    /// Seals the globals. Unless `partial`, nothing is sealed if something cannot be carried.
    #[n(0)]
    Snapshot {
        #[n(0)]
        partial: bool,
    },
    #[n(1)]
    Restore,
    #[n(2)]
    Export,
    /// Sets these globals, and leaves the others.
    #[n(3)]
    Import(#[n(0)] Graph),
}

/// The answer to every command. For `Export` it holds the whole graph. For the others it holds only
/// the number of globals, and what was left behind.
#[derive(Encode, Decode)]
pub struct GlobalsReport {
    #[n(0)]
    pub globals: u64,
    #[n(1)]
    pub graph: Graph,
}

#[derive(Default, Encode, Decode)]
pub struct Graph {
    #[n(0)]
    pub globals: Vec<(GraphValue, GraphValue)>,
    #[n(1)]
    pub objects: Vec<Object>,
    /// The values of upvalues, which functions may share.
    #[n(2)]
    pub cells: Vec<GraphValue>,
    #[n(3)]
    pub sources: Vec<Source>,
    /// What could not be carried, each as its path and its kind: `jobs[1].task`, `a coroutine`.
    #[n(4)]
    pub left_behind: Vec<(String, String)>,
}

#[derive(Clone, Encode, Decode)]
pub enum GraphValue {
    #[n(0)]
    Nil,
    #[n(1)]
    Bool(#[n(0)] bool),
    #[n(2)]
    Integer(#[n(0)] i64),
    #[n(3)]
    Float(#[n(0)] f64),
    #[n(4)]
    String(#[n(0)] Bytes),
    /// An index into `objects`.
    #[n(5)]
    Object(#[n(0)] usize),
    #[n(6)]
    LeftBehind,
}

#[derive(Encode, Decode)]
pub enum Object {
    /// Its pairs, and its metatable.
    #[n(0)]
    Table(#[n(0)] Vec<(GraphValue, GraphValue)>, #[n(1)] GraphValue),
    /// Its upvalues are indexes into `cells`.
    #[n(1)]
    Function(#[n(0)] Body, #[n(1)] Vec<usize>),
    /// A module that the enclave has too, or a field of it.
    #[n(2)]
    Builtin(#[n(0)] String, #[n(1)] Option<String>),
}

#[derive(Encode, Decode)]
pub enum Body {
    /// Made by the enclave's own compiler, and taken only from its sealed store.
    #[n(0)]
    Compiled(#[n(0)] Bytes),
    /// A function in one of the `sources`, which the enclave compiles.
    #[n(1)]
    Written {
        #[n(0)]
        source: usize,
        #[n(1)]
        lines: (u64, u64),
        /// The function's stripped dump. It is never loaded: it tells apart functions that begin
        /// and end on the same lines.
        #[n(2)]
        likeness: Bytes,
    },
}

#[derive(Encode, Decode)]
pub struct Source {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub text: Bytes,
}

/// The path of the field `key` of what lies at `parent`, which is empty for a global.
pub fn path(parent: &str, key: &GraphValue) -> String {
    let is_word = |key: &[u8]| {
        key.first().is_some_and(|first| !first.is_ascii_digit())
            && key.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
    };
    let step = match key {
        GraphValue::String(key) if is_word(key) && parent.is_empty() => {
            key.escape_ascii().to_string()
        }
        GraphValue::String(key) if is_word(key) => format!(".{}", key.escape_ascii()),
        GraphValue::String(key) => format!("[\"{}\"]", key[..key.len().min(40)].escape_ascii()),
        GraphValue::Integer(number) => format!("[{number}]"),
        GraphValue::Float(number) => format!("[{number}]"),
        GraphValue::Bool(truth) => format!("[{truth}]"),
        _ => "[?]".into(),
    };
    // Long paths are cut, since those in a linked list would grow without end.
    match parent.len() > 200 {
        true => format!("{}...", parent.trim_end_matches('.')),
        false => format!("{parent}{step}"),
    }
}
