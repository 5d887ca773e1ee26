//! Evidence from real machines, which is kept outside the repository in `../shared/evidence`.

use std::path::PathBuf;

use donjon_verifier::{AmdCollateral, Collateral, Quote};
use jiff::Timestamp;
use serde_json::Value;

/// A quote, its collateral, and what the index records of them.
pub struct Sample {
    pub name: String,
    pub folder: PathBuf,
    pub index: Value,
}

/// Every sample. A test that calls this needs `evidence`.
pub fn all() -> Vec<Sample> {
    let root = donjon_test_needs::evidence();
    let index = std::fs::read(root.join("index.json")).expect("the index of the evidence");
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
    let samples = donjon_test_needs::evidence().exists().then(all)?;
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
