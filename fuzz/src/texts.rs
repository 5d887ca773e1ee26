//! What people write: policies, env files, lists of users, emulator flags, permits and network
//! rules. Also a release's boot script.
//!
//! A TLS configuration is not among them, since reading one looks up the names in it.

use std::fmt::{Debug, Display};

use donjon_admin::workload::env_file;
use donjon_beam_launch::boot;
use donjon_host::users::parse_users;
use donjon_protocol::coordinator::CoordinatorAddress;
use donjon_protocol::grant::Permit;
use donjon_protocol::network::Destination;
use donjon_sgx_beam_launch::flags;
use donjon_verifier::Policy;

use crate::input::tagged;
use crate::{accepted, samples};

pub fn check(input: &[u8]) -> Option<()> {
    let (tag, bytes) = input.split_first()?;
    let text = || str::from_utf8(bytes).ok();
    match tag {
        b'P' => accepted(Policy::from_bytes(bytes)).map(drop),
        b'p' => reads_as_saved(text()?, |it| Policy::from_bytes(it.as_bytes()).map(drop)),
        b'e' => reads_as_saved(text()?, env_file::parse),
        b'u' => reads_as_saved(text()?, |it| Ok::<_, &str>(parse_users(it.as_bytes()))),
        b'f' => check_flags(text()?),
        b'b' => boot::extend(bytes, &["module"], Some("module")).map(drop),
        b'g' => text()?.split_once(' ').and_then(|(permit, target)| check_permit(permit, target)),
        b'n' => check_rule(text()?),
        b'c' => accepted(text()?.parse::<CoordinatorAddress>())
            .map(|it| assert_eq!(it.to_string().parse(), Ok(it))),
        _ => None,
    }
}

/// A file reads the same with a byte order mark and CRLF.
fn reads_as_saved<T: PartialEq + Debug, E: Display>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Option<()> {
    let clean = accepted(parse(text));
    if !text.contains(['\r', '\u{feff}']) {
        assert_eq!(accepted(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n")))), clean);
    }
    clean.map(drop)
}

/// Words that are written out again split the same way.
fn check_flags(text: &str) -> Option<()> {
    assert!(flags::mentions(&format!("atom {text}"), "atom"));
    let variables = [("NAME".into(), "${NAME} \"".into())].into();
    let words = accepted(flags::words(&flags::substitute(text, &variables)))?;
    let escape = |word: &String| word.chars().flat_map(|c| ['\\', c]).collect::<String>() + "'' ";
    assert_eq!(flags::words(&words.iter().map(escape).collect::<String>()).unwrap(), words);
    Some(())
}

/// A permit covers just what a plainer and slower matcher says it does.
fn check_permit(permit: &str, target: &str) -> Option<()> {
    let permit: Permit = accepted(permit.parse())?;
    // For each prefix of the target, whether the pattern so far matches it.
    let mut fits: Vec<_> = (0..=target.len()).map(|length| length == 0).collect();
    for symbol in permit.pattern.bytes() {
        let before = fits.clone();
        fits[0] &= symbol == b'*';
        for (index, byte) in target.bytes().enumerate() {
            fits[index + 1] = match symbol {
                b'*' => before[index + 1] || fits[index],
                _ => before[index] && symbol == byte,
            };
        }
    }
    assert_eq!(permit.covers(permit.operation, target), fits[target.len()]);
    Some(())
}

/// A rule is stored as it is shown, so that must read as the same rule.
fn check_rule(text: &str) -> Option<()> {
    let rule: Destination = accepted(text.parse())?;
    assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
    assert!(rule.is_within(std::slice::from_ref(&rule)));
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (hash, key) = ("ab".repeat(48), samples::HOST.public_key());
    let policy = format!(
        "version = 1\nmeasurements = [\"{hash}\"]\nrtmr1 = \"0x{hash}\"\nallow_debug = true # no\n\
         tcb_statuses = [\"UpToDate\"]\nadvisories = []\nsimulated_hosts = [\"{key}\"]\n\
         snp_vmpl = 1\nsnp_min_tcb = {{ snp = 8, microcode = 115 }}\n"
    );
    let utf16 = "\u{feff}version = 1".encode_utf16().flat_map(u16::to_le_bytes);
    vec![
        tagged(b'p', policy),
        tagged(b'P', utf16.collect::<Vec<_>>()),
        tagged(b'e', "# a\nexport A=1\nB = \"x\\n\\$\ny\" # b\nC='z'\n"),
        tagged(b'u', format!("# a\n{key} one\n\n{key}# b\n")),
        tagged(b'f', "+S 1 # a\n-x \"a b\" c\\ d '' ${OTHER:-e}\n"),
        tagged(b'b', b"l\0\0\0\x02h\x02w\x09preLoadedjh\x02w\x08progressw\x13init_kernel_startedj"),
        tagged(b'c', format!("{key}@one:7500,[::1]:7500")),
        tagged(b'g', "call:api:*_v*1 api:get_v_v21"),
        tagged(b'n', "[::ffff:10.0.0.0/104]:53-54/udp"),
        tagged(b'n', "Db.example.test.:5432"),
    ]
}
