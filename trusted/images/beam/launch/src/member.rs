//! What changes in the start of a node that is a member of a cluster.

/// The module that the kernel application needs for the cluster's distribution.
pub const CARRIER: &str = "donjon_dist";
/// The flags by which a release sets its own name and distribution. They are removed.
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

/// The flags that make the node a member. The cookie need not be secret, because only a peer that
/// has proved a member's key reaches the cookie check.
pub fn flags(node: &str) -> [&str; 7] {
    let is_long = node.split_once('@').is_some_and(|(_, host)| host.contains('.'));
    let kind = if is_long { "-name" } else { "-sname" };
    [kind, node, "-proto_dist", "donjon", "-no_epmd", "-setcookie", "unused"]
}
