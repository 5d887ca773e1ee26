//! What a script's locals share with the globals, as after `local cache = Cache`.
//!
//! A restored snapshot is a copy. Each such local is therefore tied to its cell in the snapshot, or
//! the deployed functions would go on using the original.

use std::collections::{HashSet, VecDeque};

use minicbor::{Decode, Encode};
use mlua::{Function, Value};

use super::is_c;
use crate::c;
use crate::vm::Vm;

/// No script declares this many locals, but it can chain closures into a list of any length.
const MOST_LOCALS: usize = 50_000;
const DEEPEST: usize = 32;

#[derive(Encode, Decode)]
pub struct Tie {
    #[n(0)]
    pub place: UpvaluePath,
    /// An index into the graph's cells.
    #[n(1)]
    pub cell: usize,
}

/// A deployed function, and the names of the upvalues that lead from it to a local.
#[derive(Clone, Encode, Decode)]
pub struct UpvaluePath {
    #[n(0)]
    function: String,
    #[n(1)]
    upvalues: Vec<Vec<u8>>,
}

impl Vm {
    /// Each local that deployed functions use, directly or through other functions: its path, id
    /// and value.
    pub(super) fn script_locals(&self) -> mlua::Result<Vec<(UpvaluePath, usize, Value)>> {
        let with_script = self.functions.iter().filter(|(name, _)| name.contains(':'));
        let mut waiting: VecDeque<_> = with_script
            .map(|(name, it)| {
                (UpvaluePath { function: name.clone(), upvalues: Vec::new() }, it.clone())
            })
            .collect();
        let (mut locals, mut seen) = (Vec::new(), HashSet::new());
        while let Some((place, function)) = waiting.pop_front() {
            if is_c(&function) || place.upvalues.len() == DEEPEST || locals.len() > MOST_LOCALS {
                continue;
            }
            for (identity, name, value) in c::upvalues(&self.lua, &function)? {
                if seen.insert(identity) {
                    let mut place = place.clone();
                    place.upvalues.push(name);
                    waiting.extend(value.as_function().map(|it| (place.clone(), it.clone())));
                    locals.push((place, identity, value));
                }
            }
        }
        Ok(locals)
    }

    /// A function that has the local as an upvalue, and the index of that upvalue.
    pub(super) fn find_local(
        &self,
        place: &UpvaluePath,
    ) -> mlua::Result<Option<(Function, usize)>> {
        let (mut next, mut found) = (self.functions.get(&place.function).cloned(), None);
        for wanted in &place.upvalues {
            let Some(function) = next.filter(|it| !is_c(it)) else { return Ok(None) };
            let upvalues = c::upvalues(&self.lua, &function)?;
            let Some(index) = upvalues.iter().position(|(_, name, _)| name == wanted) else {
                return Ok(None);
            };
            (next, found) = (upvalues[index].2.as_function().cloned(), Some((function, index + 1)));
        }
        Ok(found)
    }
}
