//! Evidence, and what an enclave has signed, as files that anyone can check.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_protocol::audit::{Batch, Span};
use donjon_protocol::crypto::{Digest, Signed};
use donjon_protocol::encoding::{Bytes, Cbor, decode, encode};
use donjon_protocol::evidence::{Attestation, Binding};
use donjon_protocol::keys::Origin;
use donjon_protocol::receipt::{Receipt, Subject};
use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const VERSION: u32 = 1;

/// An enclave's evidence from one session, with the collateral by which it was judged, if any.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SavedEvidence {
    #[n(0)]
    pub attestation: Attestation,
    #[n(1)]
    pub binding: Binding,
    #[n(2)]
    pub collateral: Option<Bytes>,
}

pub struct Document {
    pub evidence: SavedEvidence,
    pub body: DocumentBody,
}

pub enum DocumentBody {
    Evidence,
    Receipt(Receipt),
    Audit(Vec<Batch>, Signed<Span>),
    Key(Signed<Origin>),
    /// Data for which a workload requested evidence.
    Statement(Vec<u8>),
}

/// JSON around CBOR in base64. The salts are separate fields, so that a holder can delete some.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Layout {
    donjon: String,
    version: u32,
    /// When the file was saved, by the saver's clock. It is not signed, and suggests a time for
    /// `--at` once the collateral has expired.
    saved: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    salts: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    modules: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    signed: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    batches: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    statement: String,
    evidence: String,
}

/// Read first, since a later version may change any other field.
#[derive(Deserialize)]
struct DocumentVersion {
    #[serde(default)]
    version: u32,
}

fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::Input(format!("the file's JSON is damaged: {error}")))
}

fn pack(value: &impl Cbor) -> String {
    BASE64_STANDARD.encode(encode(value))
}

fn unpack<T: Cbor>(field: &str, text: &str) -> Result<T> {
    let value = BASE64_STANDARD.decode(text).ok().and_then(|bytes| decode(&bytes).ok());
    value.ok_or_else(|| Error::Untrusted(format!("the file's `{field}` is damaged")))
}

impl Document {
    pub fn to_json(&self) -> String {
        let saved = format!("{:.0}", jiff::Timestamp::now());
        let mut layout =
            Layout { version: VERSION, saved, evidence: pack(&self.evidence), ..Layout::default() };
        layout.donjon = self.kind().into();
        match &self.body {
            DocumentBody::Evidence => {}
            DocumentBody::Statement(data) => layout.statement = BASE64_STANDARD.encode(data),
            DocumentBody::Key(origin) => layout.signed = pack(origin),
            DocumentBody::Receipt(Receipt { claim, salts, modules }) => {
                layout.modules =
                    modules.iter().map(|(name, it)| (name.clone(), it.to_string())).collect();
                layout.signed = pack(claim);
                layout.salts = salts
                    .iter()
                    .map(|(subject, salt)| (subject.name().into(), pack(salt)))
                    .collect();
            }
            DocumentBody::Audit(batches, span) => {
                (layout.batches, layout.signed) = (pack(batches), pack(span))
            }
        }
        serde_json::to_string_pretty(&layout).expect("it is all strings") + "\n"
    }

    pub fn kind(&self) -> &'static str {
        match self.body {
            DocumentBody::Evidence => "evidence",
            DocumentBody::Receipt(_) => "receipt",
            DocumentBody::Audit(..) => "audit",
            DocumentBody::Key(_) => "key",
            DocumentBody::Statement(_) => "statement",
        }
    }

    /// `None` if the bytes are not JSON at all, as a raw quote is not.
    pub fn from_json(bytes: &[u8]) -> Result<Option<Self>> {
        let text =
            donjon_local_files::decode(bytes).ok().filter(|it| it.trim_start().starts_with('{'));
        let Some(text) = text else { return Ok(None) };
        if let DocumentVersion { version } = parse(&text)?
            && version > VERSION
        {
            return Err(Error::Input(format!(
                "the file has format version {version}; a newer Donjon is needed to read it"
            )));
        }
        let layout: Layout = parse(&text)?;
        let body = match (layout.donjon.as_str(), layout.version) {
            ("evidence", VERSION) => DocumentBody::Evidence,
            ("key", VERSION) => DocumentBody::Key(unpack("signed", &layout.signed)?),
            ("statement", VERSION) => {
                let binding = unpack::<SavedEvidence>("evidence", &layout.evidence)?.binding;
                let data = BASE64_STANDARD.decode(&layout.statement).ok();
                let data = data.filter(|data| Binding::of_statement(data) == binding);
                let other = || Error::Untrusted("the evidence is not for this statement".into());
                DocumentBody::Statement(data.ok_or_else(other)?)
            }
            ("audit", VERSION) => DocumentBody::Audit(
                unpack("batches", &layout.batches)?,
                unpack("signed", &layout.signed)?,
            ),
            ("receipt", VERSION) => {
                let salts = Subject::ALL.into_iter().filter_map(|subject| {
                    Some(
                        unpack("salts", layout.salts.get(subject.name())?)
                            .map(|salt| (subject, salt)),
                    )
                });
                let modules = layout.modules.iter().map(|(name, digest)| {
                    Some((name.clone(), Digest(hex::decode(digest).ok()?.try_into().ok()?)))
                });
                let damaged = || Error::Untrusted("the file's `modules` is damaged".into());
                DocumentBody::Receipt(Receipt {
                    modules: modules.collect::<Option<_>>().ok_or_else(damaged)?,
                    claim: unpack("signed", &layout.signed)?,
                    salts: salts.collect::<Result<_>>()?,
                })
            }
            _ => {
                return Err(Error::Input(
                    "this JSON is not a Donjon receipt, evidence, audit log or key statement"
                        .into(),
                ));
            }
        };
        Ok(Some(Self { evidence: unpack("evidence", &layout.evidence)?, body }))
    }
}
