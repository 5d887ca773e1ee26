//! Compares a receipt with the code, input and output that it is said to be for.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use donjon_admin::workload::name_of;
use donjon_local_files::{At, read};
use donjon_owner::Owner;
use donjon_owner::UsageError;
use donjon_protocol::crypto::{Digest, Hasher};
use donjon_protocol::receipt::{
    Action, Receipt, Subject, call_digest, command_line_digest, fetched_digest, result_digest,
};
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::Contents;
use donjon_session::{Error, json};
use donjon_verifier::{Attested, VerifiedReceipt};
use serde_json::Value;

use super::MAX_DOCUMENT;
use crate::commands::call::parse_arguments;
use crate::options::InputArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "What a receipt must be for")]
pub struct Claimed {
    /// The program, or each file that was deployed
    #[arg(long, value_name = "FILE")]
    code: Vec<PathBuf>,
    /// The function of a call
    #[arg(long, value_name = "MODULE:FUNCTION")]
    function: Option<String>,
    /// Each argument in turn: JSON for a call, text for a run
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    arg: Vec<String>,
    /// A run's standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// A run's standard output, or what a call printed
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A run's standard error
    #[arg(long, value_name = "FILE")]
    errors: Option<PathBuf>,
    /// Each file that a run has sent back
    #[arg(long, value_name = "FILE")]
    fetched: Vec<PathBuf>,
    #[command(flatten)]
    give: InputArgs,
}

/// Adds to `report` what the receipt says, and which of it was compared.
pub fn check(
    owner: &Owner,
    attested: &Attested,
    receipt: &Receipt,
    claimed: &Claimed,
    report: &mut Value,
) -> Result<()> {
    let modules = &receipt.modules;
    let receipt = VerifiedReceipt::new(attested, receipt).map_err(Error::from)?;
    let command = attested.identity.pin.as_ref().and_then(|pin| pin.arguments);
    if command.is_some_and(|it| it != command_line_digest(&[])) && claimed.arg.is_empty() {
        // A command such as `eval` runs code that the release's hash does not cover.
        bail!(Error::Untrusted(
            "this pinned release was given a command of its owner's choice; \
             name each of its words with --arg"
                .into()
        ));
    }
    let subjects = claimed.digests(owner, receipt.claim.action, modules.keys())?;
    if !modules.is_empty() {
        let listed = Contents { code: modules.clone(), ..Contents::default() };
        receipt.check(Subject::Code, &listed.code_digest()).map_err(Error::from)?;
        report["modules"] =
            modules.iter().map(|(name, it)| format!("{it} {}", Escaped(name))).collect();
    }
    subjects
        .iter()
        .try_for_each(|(subject, digest)| receipt.check(*subject, digest))
        .map_err(Error::from)?;
    let (checked, unchecked): (Vec<&Subject>, Vec<_>) = receipt
        .claim
        .commitments
        .keys()
        .partition(|it| subjects.iter().any(|(subject, _)| subject == *it));
    report["action"] = if receipt.claim.action == Action::Call { "call" } else { "run" }.into();
    if let Action::Run(status) = receipt.claim.action {
        report["status"] = status.into();
    }
    report["stateful"] = receipt.claim.stateful.into();
    report["matches"] = checked.iter().map(|subject| subject.name()).collect();
    report["not_compared"] = unchecked.iter().map(|subject| subject.name()).collect();
    Ok(())
}

impl Claimed {
    pub(super) fn names_anything(&self) -> bool {
        let files = [&self.input, &self.output, &self.errors].iter().any(|file| file.is_some());
        files
            || self.function.is_some()
            || !self.code.is_empty()
            || !self.arg.is_empty()
            || !self.fetched.is_empty()
            || !self.give.is_empty()
    }

    fn digests<'a>(
        &self,
        owner: &Owner,
        action: Action,
        modules: impl Iterator<Item = &'a String>,
    ) -> Result<Vec<(Subject, Digest)>> {
        let mut workload = self.give.inputs()?.with_code(owner, &self.code, 16 << 30)?;
        workload.add_supplied(modules)?;
        let (contents, mut digests) = (workload.contents()?, Vec::new());
        if !self.fetched.is_empty() {
            let files = self.fetched.iter().map(|path| Ok((name_of(path), hash(path)?)));
            digests.push((Subject::Fetched, fetched_digest(&files.collect::<Result<_>>()?)));
        }
        digests.extend((!self.code.is_empty()).then(|| (Subject::Code, contents.code_digest())));
        digests.extend((!self.give.is_empty()).then(|| (Subject::Given, contents.given_digest())));
        match (&self.function, action) {
            (Some(function), _) => {
                digests.push((
                    Subject::Arguments,
                    call_digest(function, &parse_arguments(&self.arg)?),
                ));
            }
            _ if self.arg.is_empty() => {}
            (None, Action::Call) => {
                bail!(UsageError(
                    "a call's arguments are compared together with its --function".into()
                ))
            }
            (None, Action::Run(_)) => {
                digests.push((Subject::Arguments, command_line_digest(&self.arg)))
            }
        }
        for (subject, path) in [
            (Subject::Input, &self.input),
            (Subject::Output, &self.output),
            (Subject::Errors, &self.errors),
        ] {
            let Some(path) = path else { continue };
            digests.push(match (subject, action) {
                (Subject::Output, Action::Call) => (subject, printed_result_digest(path)?),
                _ => (subject, hash(path)?),
            });
        }
        Ok(digests)
    }
}

fn printed_result_digest(path: &Path) -> Result<Digest> {
    let result =
        json::parse(&donjon_local_files::decode(&read(path, MAX_DOCUMENT)?).at("read", path)?);
    Ok(result_digest(&result.map_err(|error| anyhow!("{} is not JSON: {error}", path.display()))?))
}

fn hash(path: &Path) -> Result<Digest> {
    let mut hasher = Hasher::default();
    File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hasher)).at("read", path)?;
    Ok(hasher.finish())
}
