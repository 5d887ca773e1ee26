//! `donjon call`: a function of a deployed workload, with JSON for its arguments and its result.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use donjon_local_files::At;
use donjon_owner::UsageError;
use donjon_protocol::identity::Name;
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::MAX_VALUE;
use donjon_protocol::value::Value;
use donjon_session::document::{Document, DocumentBody};
use donjon_session::{Session, json};

use crate::context::Context;
use crate::output::OutputFile;

#[derive(clap::Args)]
pub struct CallArgs {
    /// Save a signed receipt here
    #[arg(long, value_name = "OUT")]
    receipt: Option<PathBuf>,
    /// Tag atoms and tuples in the result, rather than print them as strings and arrays
    #[arg(long)]
    exact: bool,
    /// The enclave
    name: Name,
    /// MODULE:FUNCTION in a beam enclave; a name in a lua or native one
    function: String,
    /// One for each argument; - reads one from standard input
    #[arg(value_name = "JSON", allow_negative_numbers = true)]
    arguments: Vec<String>,
}

pub fn call(context: &Context, call: CallArgs) -> Result<()> {
    let arguments = parse_arguments(&call.arguments)?;
    let receipt_file = call.receipt.as_deref().map(OutputFile::open).transpose()?;
    let (enclave, mut session) = context.open(&call.name)?;
    let (result, receipt) = session.call(&call.function, arguments, receipt_file.is_some())?;
    // The call has been made, and its result must not be lost to an enclave that has just exited.
    let remembered = enclave.remember(&mut session, false).map(drop);
    save_receipt(receipt_file, &session, receipt)?;
    writeln!(io::stdout(), "{}", json::print(&if call.exact { result } else { result.plain() }))?;
    Ok(remembered.or_else(|error| if error.is_interruption() { Ok(()) } else { Err(error) })?)
}

pub fn parse_arguments(arguments: &[String]) -> Result<Vec<Value>> {
    let parse = |(index, argument): (usize, &String)| {
        let piped = (argument == "-").then(|| {
            let bytes = donjon_local_files::read_stream(io::stdin(), 2 * MAX_VALUE as u64);
            bytes.and_then(|it| donjon_local_files::decode(&it)).at("read", "standard input")
        });
        let piped = piped.transpose()?;
        json::parse(piped.as_ref().map_or(argument, |text| text)).map_err(|error| {
            let hint = "a string needs quotes that the shell keeps, as in '\"text\"'";
            anyhow!(UsageError(format!("argument {} is not JSON ({error}); {hint}", index + 1)))
        })
    };
    arguments.iter().enumerate().map(parse).collect()
}

pub fn save_receipt(
    file: Option<OutputFile>,
    session: &Session,
    receipt: Option<Receipt>,
) -> Result<()> {
    let Some((file, receipt)) = file.zip(receipt) else { return Ok(()) };
    file.write(
        Document { evidence: session.evidence().clone(), body: DocumentBody::Receipt(receipt) }
            .to_json(),
    )
}
