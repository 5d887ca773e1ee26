//! Tickets: where they are good, and for how long.

use donjon_tests::eventually;

use crate::support::{Front, backend, site};

fn resumes(front: &Front, options: &str) -> bool {
    let said = front.s_client(options).ok();
    assert!(said.contains("hello"), "{said}");
    said.contains("Reused, TLS")
}

#[test]
fn a_ticket_outlives_a_reload_but_not_its_key_and_fits_one_site() {
    let page = backend::page("hello");
    let sites = site(page, "") + &site(page, "").replace("example.org", "other.org");
    let front = Front::new();
    front.deploy(&sites).ok();
    let [old, new] = ["-tls1_2", "-tls1_3"].map(|it| format!("{it} -servername example.org"));

    assert!(!resumes(&front, &format!("{old} -sess_out old")));
    assert!(!resumes(&front, &format!("{new} -sess_out new")));
    front.deploy(&format!("idle_timeout = '5m'\n{sites}")).ok();
    assert!(resumes(&front, &format!("{old} -sess_in old")));
    assert!(resumes(&front, &format!("{new} -sess_in new")));
    assert!(!resumes(&front, "-servername other.org -sess_in new"));
    front.await_count("resumed_handshakes_total", 2);

    // In TLS 1.2 OpenSSL offers a ticket for two hours, whatever the server says of its life.
    front.deploy(&format!("ticket_rotation = '1s'\n{sites}")).ok();
    eventually("a fresh ticket resumes", || {
        resumes(&front, &format!("{old} -sess_out brief"));
        resumes(&front, &format!("{old} -sess_in brief")).then_some(())
    });
    let is_stale = || (!resumes(&front, &format!("{old} -sess_in brief"))).then_some(());
    eventually("its key is forgotten", is_stale);
}
