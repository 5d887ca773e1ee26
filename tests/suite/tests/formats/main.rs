//! What earlier releases stored still opens, what later ones store is refused by name, and files
//! read alike however they were saved.

mod documents;
mod inventory;
mod kept;
mod later;
mod saving;
mod sealed;
mod wire;
