//! Tickets: where they are good, and for how long.

use std::fs::{self, File};
use std::io::BufRead;
use std::os::unix::fs::FileExt;

use donjon_protocol::crypto::{Digest, Secret};
use donjon_protocol::encoding::encode;
use donjon_protocol::sites::SitesCommand;
use donjon_test_needs::needs;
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
    front.deploy(&format!("ticket_rotation = '10s'\n{sites}")).ok();
    resumes(&front, &format!("{old} -sess_out brief"));
    assert!(resumes(&front, &format!("{old} -sess_in brief")));
    let is_stale = || (!resumes(&front, &format!("{old} -sess_in brief"))).then_some(());
    eventually("its key is forgotten", is_stale);
}

/// Whether any of the secrets is in memory that the process can write.
fn memory_holds(pid: u32, secrets: &[Secret]) -> bool {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        // A thread's stack may have gone since.
        let _ = memory.read_exact_at(&mut bytes, start);
        secrets.iter().any(|Secret([first, rest @ ..])| {
            let mut bytes = &bytes[..];
            std::iter::from_fn(|| (bytes.skip_until(*first).unwrap() > 0).then_some(bytes))
                .any(|after| after.starts_with(rest))
        })
    })
}

#[needs(process, root)]
#[test]
fn nothing_in_a_replicas_memory_gives_a_ticket_key_that_it_has_forgotten() {
    let (front, sites) = (Front::new(), site(backend::page("hello"), ""));
    let seed = |rotation| {
        front.deploy(&format!("ticket_rotation = '{rotation}'\n{sites}")).ok();
        let seed = Secret::random();
        let command =
            SitesCommand::SeedTickets { seed: seed.clone(), membership: Digest::default() };
        front.session_with("web").image_command(encode(&command)).unwrap();
        let next = |link: &Secret| Some(link.derive("donjon ticket chain 1", &()));
        let links = Vec::from_iter(std::iter::successors(Some(seed), next).take(3));
        let keys = Vec::from_iter(links.iter().map(|link| link.derive("donjon tickets 2", &())));
        (links, keys)
    };
    let pid = || front.pid("web");
    let await_loss = |what, secrets: &[Secret]| {
        eventually(what, || (!memory_holds(pid(), secrets)).then_some(()));
    };

    let (links, _) = seed("1h");
    assert!(memory_holds(pid(), &links[2..]), "the search does not find what must be there");
    await_loss("the seed is gone", &links[..2]);

    let (links, keys) = seed("200ms");
    resumes(&front, "-tls1_2 -sess_out ticket");
    resumes(&front, "-tls1_2 -sess_in ticket");
    await_loss("the chain has moved on", &links);
    await_loss("its keys are gone", &keys);
    assert!(!resumes(&front, "-tls1_2 -sess_in ticket"));
}
