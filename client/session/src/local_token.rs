//! The use-only token that programs find beside an enclave of their own `DONJON_HOME`.

use std::path::PathBuf;

use donjon_local_files::Home;
use donjon_protocol::identity::Name;

use crate::caller::read_token;
use crate::record::Token;

pub fn path(home: &Home, name: &Name) -> PathBuf {
    home.enclave(name).join("local.token")
}

pub fn read(home: &Home, name: &Name) -> Option<Token> {
    read_token(path(home, name))
}
