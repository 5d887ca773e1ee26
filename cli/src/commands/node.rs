//! `donjon node`: an Erlang node that forwards calls to an enclave.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use donjon_local_files::read_text;
use donjon_node::{Cookie, HiddenNode, NodeName, Settings};
use donjon_protocol::identity::Name;
use donjon_session::Caller;

use crate::context::Context;
use crate::terminal::notice;

#[derive(clap::Args)]
pub struct NodeArgs {
    /// The enclave
    name: Name,
    /// The node's name; NODE@HOST for another host name than this machine's short one
    #[arg(long, visible_alias = "name", value_name = "NODE")]
    sname: NodeName,
    /// Other users can see it in the list of processes [default: the one that erl uses]
    #[arg(long, value_name = "COOKIE")]
    cookie: Option<Cookie>,
    /// A file that holds the cookie
    #[arg(long, value_name = "FILE", conflicts_with = "cookie")]
    cookie_file: Option<PathBuf>,
    /// From `donjon grant` [default: the one that `start` or `connect` left here]
    #[arg(long, value_name = "FILE")]
    token: Option<PathBuf>,
    /// Port 0 is any [default: loopback]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
}

pub fn run(_: &Context, arguments: NodeArgs) -> Result<()> {
    let NodeArgs { name, sname, cookie, cookie_file, token, listen } = arguments;
    let caller = match token {
        Some(path) => Caller::with_token(&read_text(&path)?)?,
        None => Caller::find(&name)?,
    };
    ensure!(*caller.name() == name, "the token is for `{}`, not `{name}`", caller.name());
    let kind = caller.connect()?.attested().identity.kind;
    let cookie = match (cookie, cookie_file) {
        (Some(cookie), _) => cookie,
        (None, Some(path)) => Cookie::read(&path)?,
        (None, None) => Cookie::of_user()?,
    };
    let node = HiddenNode::start(Settings { name: sname, cookie, listen, caller, kind, notice })?;
    if !node.address().ip().is_loopback() {
        notice("Erlang distribution is not encrypted: the network can read and change these calls");
    }
    notice(format!("{} listens on {} and forwards to `{name}`", node.name(), node.address()));
    node.serve()
}
