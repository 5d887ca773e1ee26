//! Reads a policy file. Whatever is not understood is an error: a line that is skipped is a check
//! that is not made.

use std::collections::BTreeMap;
use std::fmt::Display;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::evidence::CpuSvn;
use toml::{Table, Value};

use super::{Policy, TcbUpdate, UP_TO_DATE};
use crate::claims::{SNP_TCB_PARTS, TDX_REGISTERS};
use crate::{text, x509};

/// Every key but the TDX registers.
const KEYS: [&str; 15] = [
    "version",
    "measurements",
    "machines",
    "service_tds",
    "tcb_statuses",
    "tcb_update",
    "min_tcb_evaluation_data_number",
    "advisories",
    "allow_debug",
    "sgx_min_state_cpusvn",
    "snp_vmpl",
    "snp_min_tcb",
    "snp_require_crl",
    "test_root",
    "simulated_hosts",
];

/// What the vendors' manuals call things that have another name here.
const SYNONYMS: [(&str, &str); 6] = [
    ("update", "tcb_update"),
    ("tcbevaluationdatanumber", "min_tcb_evaluation_data_number"),
    ("mrenclave", "measurements"),
    ("mrtd", "measurements"),
    ("ppid", "machines"),
    ("chip_id", "machines"),
];

const STATUSES: [&str; 8] = [
    UP_TO_DATE,
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
];

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum PolicyError {
    #[error("the policy is not text; save it as UTF-8")]
    NotText,
    /// An empty file is more likely a failed copy than a wish to accept any code.
    #[error("the policy is empty; for the defaults, write `version = 1` or pass no policy")]
    Empty,
    #[error("line {line} of the policy is not valid TOML: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("the policy has an unknown key `{key}`; {hint}")]
    UnknownKey { key: String, hint: String },
    #[error("`{key}` in the policy: {problem}")]
    Value { key: String, problem: String },
}

impl Policy {
    /// Reads a policy file as it was saved: UTF-8, or UTF-16 with a byte-order mark.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, PolicyError> {
        Self::parse(&text::decode(bytes).ok_or(PolicyError::NotText)?)
    }

    /// What others are shown of a policy file: neither its comments nor its simulated hosts. It is
    /// the same however the file was saved.
    pub fn published(file: &[u8]) -> Result<String, PolicyError> {
        let toml = text::decode(file).ok_or(PolicyError::NotText)?;
        let table: Table = toml.parse().map_err(|error| syntax_error(&toml, &error))?;
        let entries = table.into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value));
        let mut entries: BTreeMap<_, _> = entries.collect();
        entries.remove("simulated_hosts");
        entries.entry("version".into()).or_insert(1.into());
        Ok(entries.iter().map(|(key, value)| format!("{key} = {value}\n")).collect())
    }

    pub fn parse(toml: &str) -> Result<Self, PolicyError> {
        let table: Table = toml.parse().map_err(|error| syntax_error(toml, &error))?;
        if table.is_empty() {
            return Err(PolicyError::Empty);
        }
        let mut entries: Vec<_> =
            table.iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect();
        // The version is read first, because a newer version is the better explanation for a key
        // that is unknown here.
        entries.sort_by_key(|(key, _)| (key != "version", key.clone()));

        let mut policy = Self::default();
        for (index, (key, value)) in entries.iter().enumerate() {
            let result = match entries[..index].last() {
                Some((previous, _)) if previous == key => Err("it is given twice".into()),
                _ => policy.set(key, value).ok_or_else(|| unknown_key(key))?,
            };
            result.map_err(|problem| PolicyError::Value {
                key: key.clone(),
                problem: text::printable(&problem),
            })?;
        }
        Ok(policy)
    }

    /// `None` when the key is unknown.
    fn set(&mut self, key: &str, value: &Value) -> Option<Result<(), String>> {
        Some(match key {
            "version" => version(value),
            "measurements" => hashes(value, &[32, 48, 96]).map(|it| self.measurements = it),
            "machines" => hashes(value, &[8, 16, 64]).map(|it| self.machines = it),
            "service_tds" => hashes(value, &[48]).map(|it| self.service_tds = it),
            "tcb_statuses" => each(value, status).map(|it| self.tcb_statuses = it),
            "tcb_update" => tcb_update(value).map(|it| self.tcb_update = it),
            "min_tcb_evaluation_data_number" => {
                number(value, u32::MAX).map(|it| self.min_tcb_evaluation = it)
            }
            "advisories" => {
                each(value, |id| Ok(id.to_ascii_uppercase())).map(|it| self.advisories = Some(it))
            }
            "allow_debug" => boolean(value).map(|it| self.allow_debug = it),
            "sgx_min_state_cpusvn" => cpusvn(value).map(|it| self.sgx_min_state_cpusvn = Some(it)),
            "snp_vmpl" => number(value, 3).map(|it| self.snp_vmpl = it),
            "snp_min_tcb" => patch_levels(value).map(|it| self.snp_min_tcb = it),
            "snp_require_crl" => boolean(value).map(|it| self.snp_require_crl = Some(it)),
            "test_root" => each(value, certificate).map(|it| self.test_roots = it),
            "simulated_hosts" => each(value, host_key).map(|it| self.simulated_hosts = it),
            _ => {
                let index = TDX_REGISTERS.iter().position(|register| *register == key)?;
                hashes(value, &[48]).map(|it| self.registers[index] = it)
            }
        })
    }
}

fn syntax_error(toml: &str, error: &toml::de::Error) -> PolicyError {
    let offset = error.span().map_or(0, |span| span.start);
    let line = 1 + toml.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    // Escaping the line shows up invisible characters, such as a pasted no-break space.
    let source = toml.lines().nth(line - 1).unwrap_or_default();
    let problem = format!("{}, in `{source:.60}`", error.message());
    PolicyError::Syntax { line, problem: text::printable(&problem) }
}

fn unknown_key(key: &str) -> PolicyError {
    let known = [KEYS.as_slice(), &TDX_REGISTERS].concat();
    let hint = match SYNONYMS.iter().find(|(synonym, _)| *synonym == key) {
        Some((_, ours)) => format!("did you mean `{ours}`?"),
        None => suggest(key, &known),
    };
    PolicyError::UnknownKey { key: text::printable(key), hint }
}

fn suggest(word: &str, known: &[&str]) -> String {
    let word = word.to_ascii_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_ascii_lowercase();
        let is_part = word.len() > 3 && (candidate.contains(&word) || word.contains(&candidate));
        strsim::normalized_damerau_levenshtein(&word, &candidate) + if is_part { 0.5 } else { 0.0 }
    };
    let scored = known.iter().rev().map(|candidate| (likeness(candidate), candidate));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, nearest)) if score >= 0.6 => format!("did you mean `{nearest}`?"),
        _ => format!("the choices are {}", known.join(", ")),
    }
}

fn version(value: &Value) -> Result<(), String> {
    match value {
        Value::Integer(1) => Ok(()),
        Value::Integer(2..) => Err(format!("this Donjon reads version 1, not {value}; upgrade it")),
        _ => Err(format!("expected the number 1 without quotes, found {value}")),
    }
}

fn boolean(value: &Value) -> Result<bool, String> {
    value.as_bool().ok_or_else(|| format!("expected true or false without quotes, found {value}"))
}

fn number<T: TryFrom<i64> + Ord + Display>(value: &Value, max: T) -> Result<T, String> {
    let number = value.as_integer().and_then(|number| T::try_from(number).ok());
    number.filter(|it| *it <= max).ok_or_else(|| format!("expected 0 to {max}, found {value}"))
}

/// Reads a list of strings. A lone string is a list of one.
fn each<T>(value: &Value, read: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let read = |item: &Value| match item.as_str() {
        Some(string) => read(string.trim()),
        None => Err(format!("expected a string in quotes, found {item}")),
    };
    items.iter().map(read).collect()
}

fn hashes(value: &Value, lengths: &[usize]) -> Result<Vec<Vec<u8>>, String> {
    let hashes = each(value, |hex| match text::from_hex(hex) {
        Ok(hash) if lengths.contains(&hash.len()) => Ok(hash),
        _ => {
            let digits: Vec<_> = lengths.iter().map(|length| (2 * length).to_string()).collect();
            let (digits, found) = (digits.join(" or "), text::hex_digits(hex).chars().count());
            Err(format!("expected {digits} hex digits, found \"{hex}\" ({found} characters)"))
        }
    })?;
    if hashes.is_empty() {
        return Err("the list is empty; add a value, or remove the line".into());
    }
    Ok(hashes)
}

fn cpusvn(value: &Value) -> Result<CpuSvn, String> {
    let bytes = hashes(value, &[16])?.concat();
    bytes.try_into().map(CpuSvn).map_err(|_| "expected one version, found several".into())
}

fn host_key(text: &str) -> Result<PublicKey, String> {
    text.parse().map_err(|_| {
        format!("expected a key as `donjon whoami --host` prints it, found \"{text}\"")
    })
}

fn status(name: &str) -> Result<String, String> {
    if name.eq_ignore_ascii_case("Revoked") {
        return Err("a revoked platform is never accepted; remove \"Revoked\"".into());
    }
    match STATUSES.iter().find(|status| status.eq_ignore_ascii_case(name)) {
        Some(status) => Ok(status.to_string()),
        None => Err(format!("\"{name}\" is not a TCB status; {}", suggest(name, &STATUSES))),
    }
}

fn tcb_update(value: &Value) -> Result<TcbUpdate, String> {
    match value.as_str().map(|it| it.trim().to_ascii_lowercase()).as_deref() {
        Some("early") => Ok(TcbUpdate::Early),
        Some("standard") => Ok(TcbUpdate::Standard),
        _ => Err(format!("expected \"early\" or \"standard\", found {value}")),
    }
}

fn patch_levels(value: &Value) -> Result<Vec<(&'static str, u8)>, String> {
    let table = value.as_table().filter(|table| !table.is_empty()).ok_or_else(|| {
        format!("expected a table such as {{ snp = 24, microcode = 219 }}, found {value}")
    })?;
    let level = |(name, level): (&String, &Value)| {
        let part = SNP_TCB_PARTS.into_iter().find(|part| part.eq_ignore_ascii_case(name));
        let unknown =
            || format!("`{name}` is not a part of the TCB; {}", suggest(name, &SNP_TCB_PARTS));
        Ok((part.ok_or_else(unknown)?, number(level, u8::MAX)?))
    };
    table.iter().map(level).collect()
}

fn certificate(pem: &str) -> Result<Vec<u8>, String> {
    match x509::from_pem(pem.as_bytes()).as_deref() {
        Ok([der]) if x509::certificate("the root", der).is_ok() => Ok(der.clone()),
        _ => Err("expected the text of one PEM certificate, from its BEGIN line to its END".into()),
    }
}
