//! Configuration files, as people write and miswrite them.

use donjon_protocol::encoding::Stored;
use donjon_protocol::sites::{Backend, Configuration};
use proptest::prelude::*;

#[path = "../../../protocol/tests/support/mod.rs"]
mod support;

const CLEAN: &str = r#"listen = "127.0.0.1:8443"
idle_timeout = "1m"
[[site]]
names = ["example.org", "*.example.org"]
key = "web"
backend = "127.0.0.1:8080"
alpn = "h2"
"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Configuration, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    donjon_sites::read(file.path()).map(|it| it.configuration).map_err(|error| error.to_string())
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("# Our site\n\n{}", CLEAN.trim_end()),
        CLEAN.replace("example.org", "Example.ORG."),
        CLEAN.replace("\"h2\"", "['h2']").replace("1m", "60s"),
    ];
    for variant in variants {
        assert_eq!(read(&variant).unwrap(), read(CLEAN).unwrap(), "{variant}");
    }
}

#[test]
fn a_back_end_is_an_address_or_a_path() {
    let backend =
        |text| read(CLEAN.replace("127.0.0.1:8080", text)).unwrap().sites.remove(0).backend;
    assert_eq!(backend("[::1]:80"), Backend::Tcp("[::1]:80".parse().unwrap()));
    assert_eq!(backend("unix:/run/a.sock"), Backend::Unix("/run/a.sock".into()));
    assert_eq!(backend("/run/a.sock"), Backend::Unix("/run/a.sock".into()));
}

#[test]
fn each_mistake_is_named() {
    let mistakes = [
        ("listen = \"127.0.0.1:8443\"", "", "write listen ="),
        ("\"127.0.0.1:8443\"", "8443", "line 1: invalid type: integer"),
        ("\"127.0.0.1:8443\"", "['127.0.0.1:1', '127.0.0.1:1']", "twice"),
        (":8080", ":80800", "site example.org: backend `127.0.0.1:80800` is not HOST:PORT"),
        ("127.0.0.1:8080", "http://127.0.0.1:8080", "is not HOST:PORT"),
        ("127.0.0.1:8080", "unix:app.sock", "must be a whole path"),
        ("*.example.org", "a.*.org", "`a.*.org` is not a name"),
        ("*.example.org", "\\u001b[2J", "`\\u{1b}[2J` is not a name"),
        ("*.example.org", "EXAMPLE.org", "example.org is named twice"),
        ("1m", "60", "idle_timeout `60` is not a time"),
        ("idle_timeout", "drain_timeout", "up to 10s"),
        ("alpn", "client_crl", "need a client_ca"),
        ("alpn", "client_cas", "line 7: unknown field `client_cas`"),
        ("alpn", "connect_timeout", "it goes above the first [[site]]"),
        ("[[site]]", "[site]", "two pairs of brackets"),
        (":8080", ":8443", "is where it listens itself"),
        ("h2", "donjon-proof/1", "alpn cannot have"),
        ("key = \"web\"", "", "missing field `key`"),
        ("alpn = \"h2\"", "certificate = ['a', 'b']", "one `certificate` for each `key`"),
        (CLEAN, "", "no [[site]] or [[tunnel]]"),
    ];
    for (right, wrong, message) in mistakes {
        let error = read(CLEAN.replace(right, wrong)).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    assert!(read(vec![b' '; 5 << 20]).unwrap_err().contains("larger than 4M"));
    assert!(read(b"caf\xe9").unwrap_err().contains("save it as UTF-8"));
}

fn drives_a_terminal(c: char) -> bool {
    c.is_control() || c == '\u{202e}'
}

proptest! {
    #![proptest_config(support::seeded(300))]

    /// With no letter in an address, no name is ever looked up.
    #[test]
    fn a_damaged_file_is_refused_in_plain_text_or_survives_being_stored(
        place in 0..CLEAN.len(),
        cut in 0..4usize,
        junk in "[\\x00-\\x2c\\[\\]=*\u{202e}]{0,3}",
    ) {
        let mut text = CLEAN.to_owned();
        text.replace_range(place..CLEAN.len().min(place + cut), &junk);
        match read(text) {
            Ok(read) => prop_assert_eq!(Configuration::from_stored(&read.to_stored()).unwrap(), read),
            Err(error) => prop_assert!(!error.contains(drives_a_terminal)),
        }
    }
}
