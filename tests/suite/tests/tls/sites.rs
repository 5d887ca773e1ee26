//! Which site a client gets.

use crate::support::{Front, backend, site};

#[test]
fn a_name_chooses_the_site_and_its_protocols() {
    let front = Front::new();
    front.inside_key("wild", "p256", "*.example.org");
    let wild = |name, body| {
        let site = site(backend::page(body), "").replace("example.org", name);
        site.replace("web", "wild").replace("chain", "wild")
    };
    let first = site(backend::page("first"), "alpn = ['x', 'http/1.1']");
    let sites = first + &wild("*.example.org", "any") + &wild("API.Example.org.", "api");
    front.deploy(&sites).ok();

    let cases = [("example.org", "first"), ("www.example.org", "any"), ("aPi.example.org", "api")];
    for (name, body) in cases {
        assert_eq!(front.curl(name, "").ok(), body);
    }
    let strangers = ["a.b.example.org", "wwwexample.org", "127.0.0.1"];
    for name in strangers {
        assert_eq!(front.curl(name, "--insecure").ok(), "first");
    }
    assert!(front.s_client("-alpn http/1.1,x").ok().contains("ALPN protocol: x"));
    front.s_client("-alpn y").fails(1, "no application protocol");
    assert!(front.s_client("-alpn y -servername api.example.org").ok().contains("No ALPN"));

    front.deploy(&format!("strict_names = true\n{sites}")).ok();
    for name in strangers {
        front.curl(name, "--insecure").fails(35, "alert");
    }
    assert_eq!(front.curl("www.example.org", "").ok(), "any");
    front.await_count("failed_handshakes_total", 4);

    front.deploy(&(sites + &wild("127.0.0.1", "by address"))).ok();
    assert_eq!(front.curl("127.0.0.1", "--insecure").ok(), "by address");
}
