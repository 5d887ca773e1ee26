//! Collateral in files, and in a table after a report.

use donjon_collateral::{Error, Fetcher, attached, judge_by_newest_ratings, read};
use donjon_local_files::Home;
use donjon_test_authority::table::{self, ARK, ASK, CRL, VCEK, VLEK};
use donjon_test_authority::{Amd, Intel, samples};
use donjon_test_needs::needs;
use donjon_verifier::{Collateral, Expectation, Policy, Quote, verify};
use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn with_table(amd: &Amd, entries: &[(u128, &Vec<u8>)]) -> Vec<u8> {
    [amd.report([1; 48], [2; 64]), table::of(entries)].concat()
}

#[needs(evidence)]
#[test]
fn real_folders_are_read_as_they_are() {
    for sample in samples::all() {
        match read(&sample.folder, &sample.quote()) {
            Ok(collateral) => assert_eq!(Some(collateral), sample.collateral()),
            Err(error) => {
                assert!(error.to_string().starts_with(sample.index["reason"].as_str().unwrap()))
            }
        }
    }
}

#[test]
fn a_folder_says_what_it_lacks() {
    let (amd, folder) = (Amd::new(), tempfile::tempdir().unwrap());
    let (chain, quote) = (amd.chain(), Quote::parse(&with_table(&amd, &[])).unwrap());
    std::fs::write(folder.path().join("crl.der"), &chain.crl).unwrap();
    for (lacks, name, der) in [
        ("vcek.der", "vcek.der", &chain.leaf),
        ("chain.pem", "ask.der", &chain.intermediate),
        ("one ARK", "ark.der", &chain.root),
    ] {
        assert!(read(folder.path(), &quote).unwrap_err().to_string().contains(lacks));
        std::fs::write(folder.path().join(name), der).unwrap();
    }
    assert_eq!(read(folder.path(), &quote).unwrap(), Collateral::Amd(chain));
}

#[test]
fn an_attached_vlek_is_completed_by_the_key_service() {
    let (amd, cache) = (Amd::new().vlek().masked(), tempfile::tempdir().unwrap());
    let quote = Quote::parse(&with_table(&amd, &[(VLEK, &amd.chain().leaf)])).unwrap();
    assert!(attached(&quote).unwrap().is_none());
    let url = amd.serve();
    let fetcher = Fetcher {
        pccs_url: url.clone(),
        amd_kds_url: url,
        cache_dir: cache.path().into(),
        tcb_update: Default::default(),
    };
    let collateral = fetcher.fetch(&quote, Timestamp::now()).unwrap();
    verify(&quote, &collateral, &Policy::parse(&amd.policy_line()).unwrap(), Timestamp::now())
        .unwrap();
}

#[test]
fn a_table_is_read_within_its_bounds() {
    let amd = Amd::new();
    let chain = amd.chain();
    let entries =
        [(ARK, &chain.root), (ASK, &chain.intermediate), (CRL, &chain.crl), (VCEK, &chain.leaf)];
    let bytes = with_table(&amd, &entries);
    let table = |bytes: &[u8]| attached(&Quote::parse(bytes).unwrap());
    assert_eq!(table(&bytes).unwrap(), Some(Collateral::Amd(chain.clone())));
    assert!(matches!(table(&bytes[..bytes.len() - 1]), Err(Error::Table(_))));

    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let property = |(offset, byte): (usize, u8)| {
        let mut damaged = bytes.clone();
        damaged[1184 + offset] = byte;
        if let Ok(Some(Collateral::Amd(found))) = table(&damaged) {
            proptest::prop_assert_eq!(&found.leaf, &chain.leaf);
        }
        Ok(())
    };
    TestRunner::new(config).run(&(0..120usize, 0..=u8::MAX), property).unwrap();
}

#[test]
fn a_program_without_a_home_does_not_go_back_to_older_ratings_either() {
    let (intel, home) = (Intel::new(), Home::at("/dev/null/home".as_ref()).unwrap());
    let quote = Quote::parse(&intel.quote([1; 32], [2; 64])).unwrap();
    // The policy refuses the status, and so shows what else it has against the ratings.
    let policy = Policy::parse(&intel.policy_line()).unwrap();
    let refusal_by = |number| {
        let collateral = intel.clone().evaluation(number).tcb_status("OutOfDate").collateral();
        let expected = Expectation { policy: policy.clone(), ..Expectation::default() };
        let verdict = judge_by_newest_ratings(&home, &quote, &expected, |it| {
            Err(verify(&quote, &collateral, &it.policy, Timestamp::now()).unwrap_err())
        });
        verdict.unwrap_err().to_string()
    };
    let is_older = [19, 20, 19].map(|number| refusal_by(number).contains("seen here before"));
    assert_eq!(is_older, [false, false, true]);
}
