use donjon_protocol::crypto::{Digest, Nonce, PublicKey, Secret};
use donjon_protocol::encoding::encode;
use donjon_protocol::evidence::{Attestation, Binding, Evidence};
use donjon_protocol::receipt::{Action, Claim, Receipt, Subject};
use donjon_session::document::{Document, DocumentBody, SavedEvidence};
use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use crate::support::{bytes, damage, identity, seeded};

/// A document's JSON and its contents.
fn saved() -> impl Strategy<Value = (String, Vec<u8>)> {
    let salted = proptest::option::of(subsequence(Subject::ALL.to_vec(), 0..=6));
    (bytes(), proptest::option::of(bytes()), salted).prop_map(|(quote, collateral, salted)| {
        let attestation = Attestation {
            evidence: Evidence::Quote(quote.into()),
            identity: identity(Digest::default()),
            key: PublicKey([1; 32]),
            lowest_cpusvn: None,
        };
        let (binding, collateral) = (Binding([2; 32]), collateral.map(Into::into));
        let body = salted
            .map_or(DocumentBody::Evidence, |subjects| DocumentBody::Receipt(receipt(subjects)));
        let document =
            Document { evidence: SavedEvidence { attestation, binding, collateral }, body };
        (document.to_json(), contents(&document))
    })
}

fn receipt(salted: Vec<Subject>) -> Receipt {
    let claim = Claim { action: Action::Call, commitments: Default::default(), stateful: true };
    let salts = salted.into_iter().map(|subject| (subject, Nonce([subject as u8; 16])));
    Receipt {
        claim: Secret::random().sign(&claim),
        salts: salts.collect(),
        modules: Default::default(),
    }
}

fn contents(document: &Document) -> Vec<u8> {
    match &document.body {
        DocumentBody::Receipt(receipt) => encode(&(&document.evidence, receipt)),
        _ => encode(&document.evidence),
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_document_survives_editors_and_json_tools((json, expected) in saved()) {
        let compact = serde_json::from_str::<serde_json::Value>(&json)?.to_string();
        for form in [format!("\u{feff}\n{}", json.replace('\n', "\r\n")), compact, json] {
            prop_assert_eq!(&contents(&Document::from_json(form.as_bytes())?.unwrap()), &expected);
        }
    }

    #[test]
    fn a_cut_document_is_refused((json, _) in saved(), cut: Index) {
        let length = 1 + cut.index(json.trim().len() - 1);
        prop_assert!(Document::from_json(&json.as_bytes()[..length]).is_err());
    }

    #[test]
    fn a_damaged_document_that_reads_is_saved_as_it_was_read(
        (json, _) in saved(),
        damage in damage(),
    ) {
        if let Ok(Some(read)) = Document::from_json(&damage.to(json.as_bytes())) {
            let again = Document::from_json(read.to_json().as_bytes())?.unwrap();
            prop_assert_eq!(contents(&again), contents(&read));
        }
    }

    #[test]
    fn a_later_version_is_named((json, _) in saved(), version in 2u32..) {
        let later = json.replace("\"version\": 1", &format!("\"version\": {version}"));
        let error = Document::from_json(later.as_bytes()).map(drop).unwrap_err();
        prop_assert!(error.to_string().contains("newer Donjon"), "{error}");
    }
}
