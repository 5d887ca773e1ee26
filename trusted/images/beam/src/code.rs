//! A deployment's modules and files, on their way into the node.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use donjon_core::{Deployment, workspace};
use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;
use donjon_protocol::workload::Area;

use crate::agent::AGENT;

pub fn publish(id: u64) -> Result<(), Fault> {
    workspace::publish(id, |work| donjon_files::unobserved(work))
}

pub fn check(deployment: &Deployment) -> Result<(), Fault> {
    let files: Vec<_> = modules(deployment).into_iter().map(Value::Text).collect();
    if !files.is_empty() {
        AGENT.ask("donjon_code:check", vec![Value::List(files)])?;
    }
    Ok(())
}

/// Loads what [`check`] has passed.
pub fn install(deployment: &Deployment, with_variables: bool) -> Result<(), Fault> {
    let folder = match modules(deployment).is_empty() {
        true => Value::Null,
        false => Value::Text(workspace::area(deployment.id, Area::Code)),
    };
    let variables = workspace::variables(deployment.id);
    let variables = variables.into_iter().filter(|_| with_variables);
    let variables = variables.map(|(name, value)| (Value::Text(name), Value::Text(value)));
    AGENT.ask("donjon_code:load", vec![folder, Value::Map(variables.collect())]).map(drop)
}

/// The paths of a deployment's code, without its release and its include files.
pub fn modules(deployment: &Deployment) -> Vec<String> {
    let names = deployment.contents.code.keys();
    let names = names.filter(|name| !name.contains('/') && !has_extension(name, "hrl"));
    names.map(|name| format!("{}/{name}", workspace::area(deployment.id, Area::Code))).collect()
}

pub fn is_module(file: &str) -> bool {
    has_extension(file, "erl") || has_extension(file, "beam")
}

fn has_extension(file: &str, extension: &str) -> bool {
    Path::new(file).extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

pub fn start_of(file: &str) -> Result<String, Fault> {
    let mut start = Vec::new();
    let read = File::open(file).and_then(|file| file.take(4096).read_to_end(&mut start));
    read.map(|_| String::from_utf8_lossy(&start).into()).map_err(workspace::fault)
}
