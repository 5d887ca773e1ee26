//! The figures that users decide by, which lead the page.

use super::Section;
use crate::figure::Figure;

/// A group, the first of its figures with that name, and what the figure is called at the top.
const HEADLINES: [(&str, &str, &str); 12] = [
    ("workloads", "CPU", "Erlang code that computes"),
    ("rabbitmq", "quorum queue, 100 unconfirmed", "a message of RabbitMQ, 100 at a time"),
    ("published", "`inets`, kept alive", "an HTTP request through a published port, 8 at a time"),
    ("data", "SQLite commit", "a SQLite commit"),
    (
        "container",
        "`tpcb-like`, 8 at a time",
        "a transaction of pgbench in a container, 8 at a time",
    ),
    ("resume", "`donjon start`, and a call", "the start of a release"),
    ("container", "start of a deployed image", "the start of PostgreSQL's image"),
    ("container", "200 MB, in all", "the first deploy of an image of 200 MB"),
    ("call", "over loopback TCP", "a call into a release"),
    ("pkcs11", "P-256", "a P-256 signature through PKCS#11"),
    ("servers", "nginx, P-256", "a handshake of nginx, with its key in the store, 8 at a time"),
    ("tls", "full handshake, P-256", "a handshake of a `tls` enclave, in CPU time"),
];

pub fn find(sections: &[Section]) -> Vec<Figure> {
    let find = |(name, what, title): (&str, &str, &str)| {
        let run = sections.iter().find(|(group, _)| group.name == name)?.1?;
        let figure = run.figures().find(|it| it.what == what)?;
        Some(Figure { what: title.into(), ..figure.clone() })
    };
    HEADLINES.into_iter().flat_map(find).collect()
}

#[test]
fn the_saved_figures_have_each_headline() {
    let page = super::Page::open(&donjon_tests::checkout()).unwrap();
    assert_eq!(find(&page.sections()).len(), HEADLINES.len());
}
