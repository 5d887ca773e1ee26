//! An enclave's signed account of one run or call.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::crypto::{Digest, Nonce, Signed, Statement};
use crate::value::Value;

/// What a receipt commits to. Each has its own salt, so each can be disclosed alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Subject {
    #[n(0)]
    Code,
    /// Environment variables and files.
    #[n(1)]
    Given,
    /// The command line of a run, or the function and arguments of a call.
    #[n(2)]
    Arguments,
    /// A run's standard input.
    #[n(3)]
    Input,
    /// A run's standard output, or a call's result.
    #[n(4)]
    Output,
    /// A run's standard error.
    #[n(5)]
    Errors,
    /// The files that a run has sent back.
    #[n(6)]
    Fetched,
}

impl Subject {
    pub const ALL: [Self; 7] = [
        Self::Code,
        Self::Given,
        Self::Arguments,
        Self::Input,
        Self::Output,
        Self::Errors,
        Self::Fetched,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Code => "code",
            Self::Given => "given",
            Self::Arguments => "arguments",
            Self::Input => "input",
            Self::Output => "output",
            Self::Errors => "errors",
            Self::Fetched => "fetched",
        }
    }

    pub fn commit(self, salt: &Nonce, digest: &Digest) -> Digest {
        Digest::labelled("donjon commitment 1", &(self, salt, digest))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Action {
    /// With its exit status.
    #[n(0)]
    Run(#[n(0)] u8),
    #[n(1)]
    Call,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Claim {
    #[n(0)]
    pub action: Action,
    #[n(1)]
    pub commitments: BTreeMap<Subject, Digest>,
    /// Whether anything that happened earlier could have changed the result.
    #[n(2)]
    pub stateful: bool,
}

impl Statement for Claim {
    const LABEL: &'static str = "donjon receipt 1";
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Receipt {
    #[n(0)]
    pub claim: Signed<Claim>,
    #[n(1)]
    pub salts: BTreeMap<Subject, Nonce>,
    /// For a Lua run: the hash of each file of its code. Like a salt, this is needed to open a
    /// commitment.
    #[n(2)]
    pub modules: BTreeMap<String, Digest>,
}

pub fn command_line_digest(arguments: &[String]) -> Digest {
    Digest::labelled("donjon command line 1", &arguments)
}

/// The digest of the files that a run sent back. `files` has the hash of each, by its name.
pub fn fetched_digest(files: &BTreeMap<String, Digest>) -> Digest {
    Digest::labelled("donjon fetched 1", files)
}

pub fn call_digest(function: &str, arguments: &[Value]) -> Digest {
    Digest::labelled("donjon call 1", &(function, arguments))
}

pub fn result_digest(result: &Value) -> Digest {
    Digest::labelled("donjon result 1", &result.plain())
}
