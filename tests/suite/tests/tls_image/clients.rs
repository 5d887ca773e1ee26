//! Other people's clients, in both versions of TLS and with each type of key.

use donjon_tests::Outcome;
use rustls::NamedGroup;

use crate::support::{Front, backend, site};

const ERLANG: &str = r#"
    {ok, _} = application:ensure_all_started(ssl),
    Get = fun(Version) ->
        {ok, Socket} = ssl:connect({127, 0, 0, 1}, PORT, [binary, {active, false},
            {versions, [Version]}, {verify, verify_peer}, {cacertfile, "root.pem"},
            {server_name_indication, "example.org"}]),
        ok = ssl:send(Socket, "GET / HTTP/1.0\r\n\r\n"),
        {ok, Answer} = ssl:recv(Socket, 43),
        {ok, [{protocol, Used}]} = ssl:connection_information(Socket, [protocol]),
        io:format("~s ~s~n", [Used, binary:part(Answer, 43, -5)])
    end,
    Get('tlsv1.2'), Get('tlsv1.3'), halt()."#;

#[test]
fn curl_openssl_gnutls_and_erlang_connect_in_both_versions() {
    let front = Front::serving(backend::page("hello"), "");
    for version in ["1.2", "1.3"] {
        let curl = front.curl("example.org", &format!("-v --tlsv{version} --tls-max {version}"));
        assert!(curl.stderr.contains(&format!("using TLSv{version}")), "{curl:?}");
        assert_eq!(curl.ok(), "hello");

        let flag = version.replace('.', "_");
        let openssl = front.s_client(&format!("-tls{flag} -verify_hostname example.org")).ok();
        assert!(openssl.contains(&format!("New, TLSv{version}")) && openssl.contains("hello"));

        let line = format!(
            "gnutls-cli --x509cafile root.pem --sni-hostname example.org --verify-hostname \
             example.org --priority NORMAL:-VERS-ALL:+VERS-TLS{version} -p {} 127.0.0.1",
            front.port
        );
        let gnutls = Outcome::of(&mut front.program(&line), b"GET / HTTP/1.0\r\n\r\n").ok();
        assert!(gnutls.contains(&format!("(TLS{version}")) && gnutls.contains("hello"), "{gnutls}");
    }
    let mut erlang = front.program("erl -noshell -eval");
    erlang.arg(ERLANG.replace("PORT", &front.port.to_string()));
    assert_eq!(Outcome::of(&mut erlang, b"").ok(), "tlsv1.2 hello\ntlsv1.3 hello");

    let group = front.connect().conn.negotiated_key_exchange_group().unwrap().name();
    assert_eq!(group, NamedGroup::X25519MLKEM768);
    let backwards = front.s_client("-ciphersuites TLS_AES_256_GCM_SHA384:TLS_AES_128_GCM_SHA256");
    assert!(backwards.ok().contains("Cipher is TLS_AES_128_GCM_SHA256"));
    front.s_client("-tls1_1 -cipher DEFAULT@SECLEVEL=0").fails(1, "alert");
    front.s_client("-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA").fails(1, "alert");
    assert!(
        front.s_client("-groups ffdhe2048:P-384 -msg").ok().matches("ClientHello").count() == 2
    );

    // What is not TLS gets no further, and does no harm.
    let plain = front.run(&format!("curl -sS --noproxy * http://127.0.0.1:{}", front.port));
    assert!(plain.status != 0 && !plain.stdout.contains("hello"), "{plain:?}");
    assert_eq!(front.curl("example.org", "").ok(), "hello");
}

#[test]
fn each_type_of_key_signs_and_rsa_stands_beside_ecdsa() {
    let (front, page) = (Front::new(), backend::page("hello"));
    front.inside_key("rsa", "rsa2048", "example.org");
    let both = site(page, "").replace("\"web\"", "['rsa', 'web']");
    let mut sites = both.replace("\"chain.pem\"", "['rsa.pem', 'chain.pem']");
    for kind in ["p384", "ed25519"] {
        front.inside_key(kind, kind, kind);
        let own = site(page, "").replace("example.org", kind).replace("web", kind);
        sites += &own.replace("chain", kind);
    }
    front.deploy(&sites).ok();

    let cases = [
        ("", "ECDSA"),
        ("-tls1_2", "ECDSA"),
        ("-sigalgs rsa_pss_rsae_sha256", "RSA-PSS"),
        ("-sigalgs rsa_pss_rsae_sha512", "RSA-PSS"),
        ("-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256", "RSA-PSS"),
        ("-tls1_2 -sigalgs RSA+SHA384", "RSA"),
        ("-servername p384", "ECDSA"),
        ("-servername ed25519", "ed25519"),
    ];
    for (options, signature) in cases {
        let said = front.s_client(options).ok().to_lowercase();
        let line = format!("Peer signature type: {signature}\n").to_lowercase();
        assert!(said.contains(&line) && said.contains("hello"), "{options}: {said}");
    }
}
