//! Evidence from real machines, which is kept outside the repository in `../shared/evidence`.

use std::io::Write;
use std::path::{Path, PathBuf};

use donjon_verifier::{AmdCollateral, Collateral, Quote};
use jiff::Timestamp;
use serde_json::Value;

/// A quote, its collateral, and what the index records of them.
pub struct Sample {
    pub name: String,
    pub folder: PathBuf,
    pub index: Value,
}

/// Every sample. Without the folder there are none and that is said, unless `CI=true`: then it
/// is a failure.
pub fn all() -> Vec<Sample> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/evidence");
    let Ok(index) = std::fs::read(root.join("index.json")) else {
        let missing = "there is no real evidence in ../shared/evidence";
        assert!(std::env::var("CI").as_deref() != Ok("true"), "{missing}");
        // Not eprintln, which the test harness hides when a test passes.
        let test = std::thread::current();
        let _ =
            writeln!(std::io::stderr(), "SKIPPED {}: {missing}", test.name().unwrap_or_default());
        return Vec::new();
    };
    let index: Value = serde_json::from_slice(&index).expect("the index is JSON");
    let sets = index["sets"].as_object().filter(|sets| !sets.is_empty()).expect("sets");
    let sample = |(name, index): (&String, &Value)| Sample {
        name: name.clone(),
        folder: root.join(name),
        index: index.clone(),
    };
    sets.iter().map(sample).collect()
}

/// The sample of this name, or `None` when there are no samples.
pub fn named(name: &str) -> Option<Sample> {
    let samples = Some(all()).filter(|samples| !samples.is_empty())?;
    Some(samples.into_iter().find(|sample| sample.name == name).expect("a sample of that name"))
}

impl Sample {
    pub fn quote_path(&self) -> PathBuf {
        self.folder.join(if self.index["tee"] == "snp" { "report.bin" } else { "quote.bin" })
    }

    pub fn bytes(&self) -> Vec<u8> {
        std::fs::read(self.quote_path()).expect("the quote")
    }

    pub fn quote(&self) -> Quote {
        Quote::parse(&self.bytes()).expect("a real quote")
    }

    pub fn collateral(&self) -> Option<Collateral> {
        let file = |name| std::fs::read(self.folder.join(name)).ok();
        if let Some(json) = file("collateral.json") {
            return Some(Collateral::from_bytes(&json).expect("real collateral"));
        }
        let leaf = file("vcek.der").or_else(|| file("vlek.der"))?;
        let chain = AmdCollateral::from_files(&[&leaf, &file("chain.pem")?], None);
        Some(Collateral::Amd(chain.expect("real certificates")))
    }

    /// One of `valid_from`, `valid_until` and `verify_at`.
    pub fn time(&self, key: &str) -> Timestamp {
        self.index[key].as_str().and_then(|time| time.parse().ok()).expect("a time")
    }
}
