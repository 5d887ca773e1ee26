//! What `deploy` and `upgrade` bring besides code.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use donjon_admin::workload::CodeKind;
use donjon_owner::UsageError;
use donjon_owner::deploy::Changes;
use donjon_protocol::deploy::Check;
use donjon_protocol::identity::Name;

use crate::context::Context;
use crate::options::InputArgs;

#[derive(clap::Args, Default)]
pub struct ChangeArgs {
    #[command(flatten)]
    give: InputArgs,
    /// Remove this variable, or this file or folder that --file gave
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,
    /// A shell command to run in the new release before it boots, such as a migration
    #[arg(long, value_name = "COMMAND")]
    before: Option<String>,
    /// Succeed only if the release answers this, which is asked of it inside the enclave
    #[arg(long, value_name = "URL", value_parser = check)]
    check: Option<Check>,
}

impl ChangeArgs {
    pub fn changes(self) -> Result<Changes> {
        let Self { give, unset, before, check } = self;
        Ok(Changes { inputs: give.inputs()?, unset, before, check, command: Vec::new() })
    }
}

/// `rest` are the words after `--`, which is also how a file that looks like an option is named.
pub fn deploy(
    context: &Context,
    name: &Name,
    changes: ChangeArgs,
    mut code: Vec<PathBuf>,
    rest: Vec<String>,
) -> Result<()> {
    let mut changes = changes.changes()?;
    let is_image =
        |path: &PathBuf| CodeKind::of(path).is_ok_and(|it| it == CodeKind::ContainerImage);
    if let Some(first) = rest.first().filter(|it| code.is_empty() && !Path::new(it).exists()) {
        bail!(UsageError(format!(
            "there is no file {first:?}; to change a container's command, name its image before `--`"
        )));
    }
    match !rest.is_empty() && code.iter().any(is_image) {
        true => changes.command = rest,
        false => code.extend(rest.into_iter().map(PathBuf::from)),
    }
    donjon_owner::deploy::deploy(context, name, &changes, &code)
}

fn check(text: &str) -> std::result::Result<Check, &'static str> {
    const ADVICE: &str = "write a whole URL, such as http://localhost:4000/health";
    let url: http::Uri = text.parse().map_err(|_| ADVICE)?;
    let is_tls = match url.scheme_str().map(str::to_lowercase).as_deref() {
        Some("http") => false,
        Some("https") => true,
        _ => return Err(ADVICE),
    };
    let (host, authority) = url.host().zip(url.authority()).ok_or(ADVICE)?;
    let port = match url.port_u16() {
        _ if authority.as_str().contains('@') => return Err("it can hold no user or password"),
        None if authority.as_str() != host => return Err("its port is not from 1 to 65535"),
        port => port.unwrap_or(if is_tls { 443 } else { 80 }),
    };
    let path = [Some(url.path()), url.query()].into_iter().flatten().collect::<Vec<_>>().join("?");
    Ok(Check { is_tls, host: host.into(), port, path })
}
