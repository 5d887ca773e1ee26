//! Objects, mechanisms and operations. Nothing here takes a lock or talks to a store.

pub mod attributes;
pub mod mechanism;
pub mod objects;
pub mod operation;
pub mod restrictions;
pub mod template;
