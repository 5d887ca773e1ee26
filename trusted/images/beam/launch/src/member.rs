//! What changes in the start of a node that is a member of a cluster.

use std::path::Path;

use donjon_protocol::fault::Fault;

use crate::{Command, boot};

/// The module that the kernel application needs for the cluster's distribution.
pub const CARRIER: &str = "donjon_dist";
/// Whatever the release says of its name and its distribution.
pub const REPLACED: [&str; 8] = [
    "-dist_listen",
    "-epmd_module",
    "-erl_epmd_port",
    "-name",
    "-proto_dist",
    "-setcookie",
    "-sname",
    "-start_epmd",
];

/// The cookie opens nothing: no connection gets as far as it without a member's key.
pub fn flags(node: &str) -> [&str; 7] {
    let is_long = node.split_once('@').is_some_and(|(_, host)| host.contains('.'));
    let kind = if is_long { "-name" } else { "-sname" };
    [kind, node, "-proto_dist", "donjon", "-no_epmd", "-setcookie", "unused"]
}

impl Command {
    pub(crate) fn join(&mut self, node: &str) -> Result<(), Fault> {
        REPLACED.into_iter().for_each(|flag| drop(self.take(flag)));
        self.add(&flags(node));
        boot::rewrite(Path::new(&self.take("-boot").unwrap_or_default()), &[CARRIER], None)?;
        self.add(&["-boot", boot::BOOT]);
        Ok(())
    }
}
