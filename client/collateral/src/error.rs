use std::io;
use std::path::PathBuf;

/// Why there is no collateral. Text from a service has been made printable.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("no collateral in {folder}: it has no {wanted}")]
    Missing { folder: PathBuf, wanted: &'static str },
    #[error("{path}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("the certificate table after the report is damaged: {0}")]
    Table(String),
    /// The quote does not say enough for a service to find its collateral.
    #[error("cannot fetch collateral: {0}; pass it with --collateral")]
    Unidentified(&'static str),
    #[error("{setting} must be an http:// or https:// URL, not \"{value}\"")]
    Setting { setting: &'static str, value: String },
    #[error("cannot reach {url}: {cause}; check {setting} and HTTPS_PROXY, or pass --collateral")]
    Unreachable { url: String, setting: &'static str, cause: String },
    #[error("{url} is limiting requests; try again in {seconds} s")]
    RateLimited { url: String, seconds: u64 },
    #[error("{url} answered {status}: {meaning}")]
    Status { url: String, status: u16, meaning: String },
    #[error("{url} sent an unusable answer: {problem}; check {setting}")]
    HttpResponse { url: String, setting: &'static str, problem: String },
}
