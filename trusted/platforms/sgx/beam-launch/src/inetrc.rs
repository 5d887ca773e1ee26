//! The settings of Erlang's resolver: those that Gramine needs, around the workload's own.
//!
//! OTP's default is the `native` method, which halts the node if it cannot start its program.

use std::fs;

use donjon_protocol::text::Escaped;

use crate::CommandBuilder;
use crate::flags::mentions;

/// The file that the node reads.
pub const PATH: &str = "/work/inetrc";
/// The same without the workload's settings.
pub const FALLBACK: &str = "/work/inetrc.fallback";
/// The host name, which is the same on every machine. Without a dot in it,
/// OTP 25 would start a program to look the name up.
pub const HOST_NAME: &str = "localhost.localdomain";

/// `resolver` is the port of the launcher's name server. Later settings win over earlier ones.
pub fn text(resolver: Option<u16>, own: &str) -> String {
    let lookup = if resolver.is_some() { "{lookup, [file, dns]}." } else { "{lookup, [file]}." };
    let restored_lookup = if mentions(own, "native") { lookup } else { "" };
    let name_server =
        resolver.map_or(String::new(), |port| format!("{{nameserver, {{127,0,0,1}}, {port}}}."));
    // Without UDP, OTP cannot ask for the host's name. It falls back on `nohost.nodomain`, and
    // would search that domain.
    let names = format!(r#"["localhost", "{HOST_NAME}", "nohost", "nohost.nodomain"]"#);
    format!(
        r#"{{hosts_file, ""}}. clear_search. {{domain, ""}}. {{usevc, true}}. {lookup}
           {{host, {{127,0,0,1}}, {names}}}. {{host, {{0,0,0,0,0,0,0,1}}, {names}}}.
           {own}
           {{resolv_conf, ""}}. {restored_lookup} {name_server}
        "#
    )
}

impl CommandBuilder {
    /// Points the node at [`PATH`], and gives the text of the file that it would have read.
    pub(crate) fn replace_inetrc(&mut self) -> String {
        let by_flag = self.take_parameter("-kernel", "inetrc");
        let by_flag = by_flag.map(|term| term.trim_matches(['"', '\'']).to_owned());
        // A flag wins over both sys.config and the variable.
        self.add(&["-kernel", "inetrc", &format!("\"{PATH}\"")]);
        let Some(path) = by_flag.or_else(|| self.variable("ERL_INETRC")) else {
            return String::new();
        };
        let own = match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => {
                self.notices.push(format!("cannot read the inetrc {}: {error}", Escaped(&path)));
                return String::new();
            }
        };
        if mentions(&own, "native") {
            self.ignore("`native` in the inetrc", "names are looked up with `file` and `dns`");
        }
        if mentions(&own, "resolv_conf") {
            self.ignore("`resolv_conf` in the inetrc", "the host answers lookups");
        }
        // If the file has a syntax error, OTP says so and keeps its default.
        self.eval_first(&format!(
            "lists:member(native, inet_db:res_option(lookup)) andalso inet_db:add_rc(\"{FALLBACK}\")"
        ));
        own
    }
}
