//! GET requests with a deadline and a size limit, which wait out rate limits.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use donjon_verifier::printable;
use ureq::http::{HeaderMap, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::Error;

const MAX_BODY: u64 = 1024 * 1024;
const MAX_ATTEMPTS: u32 = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// AMD answers the same request only once in this period, and does not always say how long to wait.
const RATE_LIMIT_PAUSE: Duration = Duration::from_secs(10);
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct VendorService {
    pub base: String,
    /// The variable that names this service, for messages.
    setting: &'static str,
    agent: Agent,
    deadline: Instant,
}

pub(crate) struct HttpResponse {
    url: String,
    setting: &'static str,
    status: u16,
    headers: HeaderMap,
    pub body: Vec<u8>,
}

impl VendorService {
    pub fn new(setting: &'static str, base: &str, timeout: Duration) -> Result<Self, Error> {
        let base = base.trim().trim_end_matches('/');
        let proxy = match base.parse::<Uri>().ok().as_ref().and_then(Uri::scheme_str) {
            Some("https") => Proxy::try_from_env(),
            Some("http") => None,
            _ => return Err(Error::Setting { setting, value: shown(base) }),
        };
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            // Only the service that the user named is contacted.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("donjon/", env!("CARGO_PKG_VERSION")));
        let agent = config.build().new_agent();
        Ok(Self { base: base.into(), setting, agent, deadline: Instant::now() + timeout })
    }

    pub fn get(&self, path: &str) -> Result<HttpResponse, Error> {
        self.get_url(&format!("{}/{path}", self.base))
    }

    pub fn get_url(&self, url: &str) -> Result<HttpResponse, Error> {
        let mut attempt = 1;
        loop {
            let answer = self.request(url)?;
            let pause = match answer.status {
                200 => return Ok(answer),
                429 => answer.retry_after().unwrap_or(RATE_LIMIT_PAUSE),
                502..=504 => answer.retry_after().unwrap_or(OUTAGE_PAUSE),
                _ => return Err(answer.refusal()),
            };
            if attempt == MAX_ATTEMPTS || pause >= self.remaining() {
                return Err(match answer.status {
                    429 => Error::RateLimited { url: answer.url, seconds: pause.as_secs() },
                    _ => answer.refusal(),
                });
            }
            std::thread::sleep(pause);
            attempt += 1;
        }
    }

    pub fn unusable(&self, problem: impl Display) -> Error {
        let problem = printable(&problem.to_string());
        Error::HttpResponse { url: shown(&self.base), setting: self.setting, problem }
    }

    fn request(&self, url: &str) -> Result<HttpResponse, Error> {
        let setting = self.setting;
        let failure = |error| match error {
            ureq::Error::BodyExceedsLimit(limit) => {
                let problem = format!("it is longer than {limit} bytes");
                Error::HttpResponse { url: shown(url), setting, problem }
            }
            ureq::Error::Timeout(_) => {
                Error::Unreachable { url: shown(url), setting, cause: "it timed out".into() }
            }
            _ => Error::Unreachable {
                url: shown(url),
                setting,
                cause: printable(&error.to_string()),
            },
        };
        let request = self.agent.get(url).config().timeout_global(Some(self.remaining())).build();
        let (head, body) = request.call().map_err(failure)?.into_parts();
        let body = body.into_with_config().limit(MAX_BODY).read_to_vec().map_err(failure)?;
        Ok(HttpResponse {
            url: shown(url),
            setting,
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        })
    }

    fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

impl HttpResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn unusable(&self, problem: impl Display) -> Error {
        let problem = printable(&problem.to_string());
        Error::HttpResponse { url: self.url.clone(), setting: self.setting, problem }
    }

    fn retry_after(&self) -> Option<Duration> {
        let value = self.header("Retry-After")?;
        if let Ok(seconds) = value.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    }

    fn refusal(self) -> Error {
        let setting = self.setting;
        let mut meaning = match self.status {
            300..=399 => format!("it redirects elsewhere; put the final address in {setting}"),
            401 | 403 => format!("it refuses this client; check {setting}"),
            404 => {
                format!("it has nothing for this platform; check {setting}, or pass --collateral")
            }
            410 => "it no longer offers this version of its API; upgrade Donjon".into(),
            500.. => "the service is failing; try again later, or pass --collateral".into(),
            _ => format!("it rejects the request; check {setting}"),
        };
        // Intel's service explains itself in a header.
        if let Some(message) = self.header("Error-Message") {
            meaning += &format!(" (it says: {:.200})", printable(message));
        }
        Error::Status { url: self.url, status: self.status, meaning }
    }
}

/// A URL for a message, without the password that it may hold.
fn shown(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, rest))) => printable(&format!("{scheme}://{rest}")),
        _ => printable(url),
    }
}
