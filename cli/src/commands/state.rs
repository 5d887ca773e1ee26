//! `donjon state`: the globals of a lua enclave.

mod data;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use donjon_local_files::{At, read};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::lua::state::{GlobalsCommand, GlobalsReport, Graph};
use donjon_protocol::session::MAX_VALUE;
use donjon_protocol::text::Escaped;
use donjon_session::json;

use crate::context::Context;
use crate::terminal::notice;

const WALKER: &str = include_str!("../../../client/lua/donjon/graph.lua");
const CAPTURE: &str = include_str!("state/capture.lua");
const MOST_NAMED: usize = 100;

#[derive(Args)]
pub struct StateArgs {
    #[command(subcommand)]
    action: StateCommand,
}

#[derive(Subcommand)]
enum StateCommand {
    /// Seal the globals; each later boot restores them
    Snapshot {
        /// The enclave
        name: Name,
        /// Go on without what cannot be carried
        #[arg(long)]
        partial: bool,
    },
    /// Go back to the globals of the last snapshot
    Restore {
        /// The enclave
        name: Name,
    },
    /// Print the globals' data as JSON
    Export {
        /// The enclave
        name: Name,
    },
    /// Set globals from the object in a .json file, or from what a Lua program leaves when lua5.4 has run it here
    Import {
        /// The enclave
        name: Name,
        /// Go on without what cannot be carried
        #[arg(long)]
        partial: bool,
        /// FILE is what the Lua module's `donjon.graph` has written; - is standard input
        #[arg(long)]
        graph: bool,
        /// A .json file, or a Lua program
        file: PathBuf,
        /// For the program
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARG")]
        arguments: Vec<String>,
    },
}

pub fn run(context: &Context, StateArgs { action }: StateArgs) -> Result<()> {
    let (report, done) = match action {
        StateCommand::Snapshot { name, partial } => {
            let report = ask(context, &name, GlobalsCommand::Snapshot { partial })?;
            insist(&report.graph, partial, "sealed")?;
            (report, "sealed")
        }
        StateCommand::Restore { name } => {
            (ask(context, &name, GlobalsCommand::Restore)?, "restored")
        }
        StateCommand::Export { name } => {
            let mut graph = ask(context, &name, GlobalsCommand::Export)?.graph;
            writeln!(io::stdout(), "{}", json::print(&data::of(&mut graph)?))?;
            name_what_is_left(&graph);
            return Ok(());
        }
        StateCommand::Import { name, partial, graph, file, arguments } => {
            let graph = if graph { read_graph(&file) } else { globals_of(&file, &arguments) }?;
            insist(&graph, partial, "imported")?;
            (ask(context, &name, GlobalsCommand::Import(graph))?, "imported")
        }
    };
    name_what_is_left(&report.graph);
    notice(format!("{done} {} globals", report.globals));
    let left = report.graph.left_behind.iter();
    let left: Vec<_> =
        left.map(|(path, what)| serde_json::json!({ "path": path, "what": what })).collect();
    context.report(serde_json::json!({ "globals": report.globals, "left_behind": left }), "")
}

fn ask(context: &Context, name: &Name, command: GlobalsCommand) -> Result<GlobalsReport> {
    let _turn =
        (!matches!(command, GlobalsCommand::Export)).then(|| context.turn(name)).transpose()?;
    let (enclave, mut session) = context.open(name)?;
    let kind = session.attested().identity.kind;
    ensure!(kind == Kind::Lua, "{name} is a {kind} enclave, and only a lua enclave has globals");
    let report = decode(&session.image_command(encode(&command))?)?;
    enclave.remember(&mut session, false)?;
    Ok(report)
}

fn insist(graph: &Graph, partial: bool, done: &str) -> Result<()> {
    if !partial && !graph.left_behind.is_empty() {
        name_what_is_left(graph);
        bail!("nothing was {done}; with --partial the rest is");
    }
    Ok(())
}

fn name_what_is_left(graph: &Graph) {
    for (path, what) in graph.left_behind.iter().take(MOST_NAMED) {
        notice(format!("cannot carry {}: it is {}", Escaped(path), Escaped(what)));
    }
    if let Some(more @ 1..) = graph.left_behind.len().checked_sub(MOST_NAMED) {
        notice(format!("and {more} more"));
    }
}

fn read_graph(file: &Path) -> Result<Graph> {
    let bytes = match file == Path::new("-") {
        true => {
            donjon_local_files::read_stream(io::stdin(), MAX_VALUE as u64).at("read", "the globals")
        }
        false => read(file, MAX_VALUE as u64),
    }?;
    decode(&bytes).context("this is not a graph of globals")
}

fn globals_of(file: &Path, arguments: &[String]) -> Result<Graph> {
    let text = read(file, MAX_VALUE as u64)?;
    if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        let text = donjon_local_files::decode(&text).at("read", file)?;
        let object = json::parse(&text).map_err(|error| anyhow!("{}: {error}", file.display()))?;
        return data::graph(&object);
    }
    let scratch = tempfile::tempdir()?;
    let [capture, walker, graph] =
        ["capture.lua", "graph.lua", "graph"].map(|it| scratch.path().join(it));
    std::fs::write(&capture, CAPTURE).and(std::fs::write(&walker, WALKER))?;
    let mut lua = process::Command::new("lua5.4");
    lua.args([&capture, &walker, &graph, file]).args(arguments).stdout(io::stderr());
    let status =
        lua.status().context("cannot run lua5.4, which runs the program here; install it")?;
    ensure!(
        status.success() && graph.exists(),
        "{} did not run to its end as a Lua program; data goes in a .json file",
        file.display()
    );
    read_graph(&graph)
}
