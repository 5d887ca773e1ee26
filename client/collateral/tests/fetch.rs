//! The client against loopback stand-ins for the vendors' services.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::time::Duration;

use donjon_collateral::{Error, Fetcher};
use donjon_test_authority::Server;
use donjon_test_authority::{Amd, Intel, Reply, samples};
use donjon_test_needs::needs;
use donjon_verifier::{Collateral, Policy, Quote, QuoteOrigin, TcbUpdate, verify};
use jiff::{SignedDuration, Timestamp};
use tempfile::TempDir;

fn fetcher(url: &str) -> (Fetcher, TempDir) {
    let home = TempDir::new().unwrap();
    (
        Fetcher {
            pccs_url: url.into(),
            amd_kds_url: url.into(),
            cache_dir: home.path().join("cache"),
            tcb_update: TcbUpdate::default(),
        },
        home,
    )
}

fn sgx(intel: &Intel) -> Quote {
    Quote::parse(&intel.quote([1; 32], [2; 64])).unwrap()
}

fn snp(amd: &Amd) -> Quote {
    Quote::parse(&amd.report([1; 48], [2; 64])).unwrap()
}

#[test]
fn fetched_collateral_verifies() {
    let (intel, turin) = (Intel::new(), Amd::new());
    let genoa = turin.clone().early_genoa();
    let td = Quote::parse(&intel.td_quote([1; 48], [2; 64])).unwrap();
    for (quote, url, root) in [
        (sgx(&intel), intel.serve() + "/sgx/certification/v4/", intel.policy_line()),
        (td, intel.serve(), intel.policy_line()),
        (snp(&turin), turin.serve(), turin.policy_line()),
        (snp(&genoa), genoa.serve(), genoa.policy_line()),
    ] {
        let collateral = fetcher(&url).0.fetch(&quote, Timestamp::now()).unwrap();
        let policy = Policy::parse(&(root + "snp_require_crl = true")).unwrap();
        verify(&quote, &collateral, &policy, Timestamp::now()).unwrap();
    }
}

#[needs(evidence)]
#[test]
fn intels_real_documents_arrive_unchanged() {
    for sample in samples::all() {
        let quote = sample.quote();
        if let (QuoteOrigin::Intel(Some(platform)), Some(real)) =
            (quote.origin(), sample.collateral())
        {
            let server = Server::pccs(platform.pck_ca, std::slice::from_ref(&real));
            assert_eq!(
                fetcher(&server.url()).0.fetch(&quote, sample.time("verify_at")).unwrap(),
                real
            );
        }
    }
}

#[test]
fn the_cache_serves_for_a_day_and_ignores_other_formats() {
    let (intel, now) = (Intel::new(), Timestamp::now());
    let server = intel.server();
    let (fetcher, _home) = fetcher(&server.url());
    let requests_after =
        |at| fetcher.fetch(&sgx(&intel), at).map(|_| server.requests().len()).unwrap();
    assert_eq!(requests_after(now), 4);
    assert_eq!(requests_after(now + SignedDuration::from_hours(19)), 4);
    assert_eq!(requests_after(now + SignedDuration::from_hours(23)), 8);

    let entry = fetcher.cache_dir.read_dir().unwrap().next().unwrap().unwrap().path();
    let newer = std::fs::read_to_string(&entry).unwrap().replacen('1', "2", 1);
    std::fs::write(entry, newer).unwrap();
    assert_eq!(requests_after(now), 12);
}

#[test]
fn the_cache_outlasts_an_outage_until_it_expires() {
    let (intel, now) = (Intel::new(), Timestamp::now());
    let server = intel.server();
    let (fetcher, _home) = fetcher(&server.url());
    let cached = fetcher.fetch(&sgx(&intel), now).unwrap();
    server.reply_next([Reply::status(500), Reply::status(500)]);

    let entry = fetcher.cache_dir.read_dir().unwrap().next().unwrap().unwrap().path();
    let last_week = now - SignedDuration::from_hours(7 * 24);
    std::fs::File::open(entry).unwrap().set_modified(last_week.into()).unwrap();
    for _ in 0..2 {
        assert_eq!(fetcher.fetch(&sgx(&intel), now).unwrap(), cached);
        assert_eq!(server.requests().len(), 5);
    }
    fetcher.fetch(&sgx(&intel), now + SignedDuration::from_hours(31 * 24)).unwrap_err();
}

#[test]
fn neither_a_mirror_nor_the_cache_can_leave_amds_list_out() {
    let (amd, now) = (Amd::new(), Timestamp::now());
    let (quote, mut chain) = (snp(&amd), amd.chain());
    let QuoteOrigin::Amd(chip) = quote.origin() else { unreachable!() };
    for empty in ["", "-----BEGIN X509 CRL-----\n-----END X509 CRL-----\n"] {
        chain.crl = empty.into();
        let mirror = Server::kds(chip.products[0], &chip, &chain);
        fetcher(&mirror.url()).0.fetch(&quote, now).unwrap_err();
        assert!(mirror.requests().last().unwrap().ends_with("/crl"));
    }

    let (fetcher, _home) = fetcher(&amd.serve());
    fetcher.fetch(&quote, now).unwrap();
    let entry = fetcher.cache_dir.read_dir().unwrap().next().unwrap().unwrap().path();
    let stripped = std::fs::read_to_string(&entry).unwrap().replace("\"crl\"", "\"other\"");
    std::fs::write(entry, stripped).unwrap();
    assert_eq!(fetcher.cached(&quote), None);
    assert!(!fetcher.fetch(&quote, now).unwrap().lacks_revocation_list());
}

#[test]
fn a_list_is_taken_in_pem_too() {
    let intel = Intel::new();
    let Collateral::Intel(mut sent) = intel.collateral() else { unreachable!() };
    let expected = Collateral::Intel(sent.clone());
    sent.pck_crl = pem::encode(&pem::Pem::new("X509 CRL", sent.pck_crl)).into();
    let server = Server::pccs("processor", &[Collateral::Intel(sent)]);
    assert_eq!(fetcher(&server.url()).0.fetch(&sgx(&intel), Timestamp::now()).unwrap(), expected);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_outlasts_the_timeout() {
    let amd = Amd::new();
    let server = amd.server();
    let (fetcher, _home) = fetcher(&server.url());
    fetcher.refresh(&snp(&amd), Fetcher::TIMEOUT).unwrap();
    server.limit_rate(Duration::from_secs(1));
    server.reply_next([Reply::status(429).header("Retry-After", "1")]);
    fetcher.refresh(&snp(&amd), Fetcher::TIMEOUT).unwrap();
    assert_eq!(server.requests().len(), 7);

    server.limit_rate(Duration::from_secs(3600));
    let error = fetcher.refresh(&snp(&amd), Fetcher::TIMEOUT).unwrap_err();
    assert!(matches!(error, Error::RateLimited { seconds: 3600, .. }), "{error}");
}

#[test]
fn each_failure_of_the_service_is_explained_and_not_cached() {
    let intel = Intel::new();
    let outage = Reply::status(503).header("Retry-After", "Thu, 01 Jan 1970 00:00:00 GMT");
    for (replies, words) in [
        (vec![Reply::status(404)], "nothing for this platform"),
        (vec![Reply::status(400).header("Error-Message", "bad\tFMSPC")], r"bad\tFMSPC"),
        (vec![Reply::status(302).header("Location", "/elsewhere")], "redirects"),
        (vec![outage; 3], "try again later"),
        (vec![Reply::ok("<html>")], "not a signed document"),
        (vec![Reply::ok(vec![b' '; 2 << 20])], "longer than"),
    ] {
        let server = intel.server();
        server.reply_next(replies);
        let (fetcher, _home) = fetcher(&server.url().replace("//", "//user:secret@"));
        let error = fetcher.fetch(&sgx(&intel), Timestamp::now()).unwrap_err().to_string();
        assert!(error.contains(words) && !error.contains("secret"), "{error}");
        assert!(!fetcher.cache_dir.exists());
    }
}

#[test]
fn a_silent_service_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (fetcher, _home) = fetcher(&format!("http://{}", silent.local_addr().unwrap()));
    let error = fetcher.refresh(&sgx(&Intel::new()), Duration::from_millis(200)).unwrap_err();
    assert!(error.to_string().contains("timed out; check DONJON_PCCS_URL"), "{error}");
}

#[test]
fn a_report_that_no_service_can_place_is_not_asked_about() {
    let amd = Amd::new();
    let server = amd.server();
    for amd in [amd.clone().masked(), amd.vlek()] {
        let error = fetcher(&server.url()).0.fetch(&snp(&amd), Timestamp::now()).unwrap_err();
        assert!(matches!(error, Error::Unidentified(_)), "{error}");
    }
    assert!(server.requests().is_empty());
}

/// Runs itself in a child process, the only safe way to set variables.
#[test]
fn the_environment_names_the_service_and_the_proxy() {
    const CHILD: &str = "DONJON_TEST_SERVICE";
    if let Ok(url) = std::env::var(CHILD) {
        let fetcher = Fetcher::from_env("unused", TcbUpdate::Early);
        assert_eq!(fetcher.pccs_url, url);
        let error = fetcher.refresh(&sgx(&Intel::new()), Fetcher::TIMEOUT).unwrap_err();
        return assert!(matches!(error, Error::Unreachable { .. }), "{error}");
    }
    let [service, proxy] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let address = service.local_addr().unwrap();
    let proxy_url = format!("http://{}", proxy.local_addr().unwrap());
    let (heard, request) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut lines = BufReader::new(proxy.accept().unwrap().0).lines();
        heard.send(lines.next().unwrap().unwrap())
    });
    let child = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("the_environment_names")
        .env_clear()
        .envs([CHILD, "DONJON_PCCS_URL"].map(|name| (name, format!("https://{address}"))))
        .env("HTTPS_PROXY", proxy_url)
        .output()
        .unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));
    assert_eq!(request.try_recv(), Ok(format!("CONNECT {address} HTTP/1.1")));
}
