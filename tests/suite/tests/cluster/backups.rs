//! The owner's machine goes back to a backup, or loses files, while members run on elsewhere.

use donjon_protocol::keys::KeyType;
use donjon_tests::{Daemon, Machine, free_port};

use crate::changes::{holdings, pair, without};
use crate::farm::Owner;

/// `a` on the owner's machine and `b` on a server, with the key `web` and a grant for `nginx`.
struct Setting {
    owner: Owner,
    daemon: Option<Daemon>,
    server: Machine,
    address: String,
}

impl Setting {
    fn idle() -> Self {
        let (owner, server) = (Owner::default(), Machine::default());
        server.file("users", owner.whoami());
        let address = format!("127.0.0.1:{}", free_port());
        let mut setting = Self { owner, daemon: None, server, address };
        setting.serve();
        setting
    }

    fn new() -> Self {
        let setting = Self::idle();
        setting.owner.line("start keys --name a").ok();
        setting.add("keys", "b", "--join a");
        setting.owner.line("key gen web --type p256 --in a").ok();
        setting.owner.line("grant a nginx --allow sign:* --out token").ok();
        setting
    }

    fn add(&self, kind: &str, name: &str, options: &str) {
        let place = format!("--on {} --trust-simulated {}", self.address, self.server.host_key());
        self.owner.line(&format!("start {kind} --name {name} {place} {options}")).ok();
    }

    fn serve(&mut self) {
        let line = ["serve", "--listen", &self.address, "--users", "users"];
        self.daemon = Some(self.server.daemon(&line));
    }

    fn shut_down(&mut self) {
        self.daemon.take().unwrap().terminate();
    }

    fn back_up(&self) {
        self.owner.line("stop a").ok();
        self.owner.sh("cp -a home backup").ok();
        self.owner.line("start keys --name a").ok();
    }

    fn restore(&self) {
        self.owner.line("stop a").ok();
        self.owner.sh("rm -r home; cp -a backup home").ok();
    }

    fn key(&self, name: &str, label: &str) -> String {
        self.owner.session_with(name).key_info(label).unwrap().fingerprint().to_string()
    }

    #[track_caller]
    fn assert_both_hold(&self, expected: &str) {
        assert_eq!(["a", "b"].map(|name| holdings(&self.owner, name)), [expected; 2]);
    }
}

#[test]
fn an_owner_restored_from_a_backup_catches_up_from_a_newer_replica() {
    let setting = Setting::new();
    let owner = &setting.owner;
    owner.line("key gen gone --type p256 --in a").ok();
    owner.line("grant a again --allow sign:* --out again").ok();
    owner.line("revoke a again").ok();
    setting.back_up();
    for change in [
        "key delete web --in a",
        "key gen web --type p256 --in a",
        "key delete gone --in a",
        "key gen new --type p256 --in a",
        "revoke a nginx",
        "grant a again --allow sign:web --out again",
        "grant a later --allow sign:* --out later",
    ] {
        owner.line(change).ok();
    }
    let (web, grants) = (setting.key("b", "web"), owner.line("grants b --json").json());

    setting.restore();
    owner.line("start keys --name a").ok();
    setting.assert_both_hold("again later local new web");
    assert_eq!(["a", "b"].map(|name| setting.key(name, "web")), [web.clone(), web]);
    assert_eq!(owner.line("grants b --json").json(), grants);

    // A command that starts no replica catches up first as well.
    setting.restore();
    owner.line("key gen gone --type p256 --in b").fails(1, "missed 1 of the members:\n  a: ");
    owner.line("start keys --name a").ok();
    setting.assert_both_hold("again later local gone new web");

    // A replica that is taken out first keeps the keys of the backup.
    setting.restore();
    owner.line("expel a").ok();
    owner.line("start keys --name a").ok();
    assert_eq!(holdings(owner, "a"), "local nginx gone web");
    assert_eq!(holdings(owner, "b"), "again later local gone new web");
    assert_ne!(setting.key("a", "web"), setting.key("b", "web"));
}

#[test]
fn changes_made_apart_are_merged_and_cost_no_key_and_no_revocation() {
    let mut setting = Setting::new();
    setting.owner.line("grant a apache --allow sign:* --out apache").ok();
    setting.owner.line("key gen old --type p256 --in a").ok();
    setting.owner.sh("openssl genpkey -algorithm ed25519 -out own.pem").ok();
    setting.back_up();
    for change in [
        "key delete web --in a",
        "key gen web --type p256 --in a",
        "key gen theirs --type p256 --in a",
        "key delete old --in a",
        "key import own own.pem --in a",
        "key delete own --in a",
        "revoke a nginx",
        "grant a unheard --allow sign:* --out unheard",
    ] {
        setting.owner.line(change).ok();
    }
    let theirs = setting.key("b", "web");

    setting.shut_down();
    setting.restore();
    setting.owner.line("start keys --name a").fails(0, "missed 1");
    for change in [
        "key delete web --in a",
        "key gen web --type p256 --in a",
        "key gen ours --type p256 --in a",
        "key import own own.pem --in a",
        "grant a nginx --allow sign:web --out token",
        "revoke a apache",
        "revoke a unheard",
    ] {
        setting.owner.line(change).fails(1, "missed 1");
    }
    let ours = setting.key("a", "web");

    setting.serve();
    let owner = &setting.owner;
    owner
        .line("sync a")
        .fails(1, "different keys `web`")
        .fails(1, "`nginx` was changed in two ways");
    setting.assert_both_hold("local ours own theirs web");
    assert_eq!(["a", "b"].map(|name| setting.key(name, "web")), [ours, theirs.clone()]);

    // The wrong key must not be deleted in its stead.
    owner.line("stop a").ok();
    owner.line("key delete web --in a").fails(1, "`a` is stopped");
    owner.line("start keys --name a").fails(1, "different keys `web`");
    owner.line("key delete web --in a").ok();
    assert_eq!(["a", "b"].map(|name| setting.key(name, "web")), [theirs.clone(), theirs]);
    owner.line("grant a nginx --allow sign:web --out token").ok();
    setting.assert_both_hold("local nginx ours own theirs web");
}

#[test]
fn a_restored_owner_learns_who_has_joined_and_who_was_expelled() {
    let setting = Setting::new();
    let owner = &setting.owner;
    setting.add("keys", "c", "--join a");
    setting.back_up();
    owner.line("expel c").ok();
    owner.line("key delete web --in c").ok();
    setting.add("keys", "d", "--join a");

    setting.restore();
    owner.line("start keys --name a").fails(0, "`c` has left").fails(0, "`d` is a member too");
    assert_eq!(owner.members("a"), ["a", "b", "d"]);
    owner.line("key gen later --type p256 --in a").ok();
    owner.line("revoke a nginx").ok();
    assert_eq!(["a", "b", "d"].map(|name| holdings(owner, name)), ["local later web"; 3]);
    assert_eq!(holdings(owner, "c"), "local");
    owner.line("cluster c").fails(1, "in no cluster");
}

#[test]
fn a_restored_owner_starts_and_upgrades_what_was_packed_since() {
    let setting = Setting::new();
    let owner = &setting.owner;
    setting.add("keys", "e", "--join a");
    setting.back_up();
    setting.add("keys", "c", "--join a --memory 512M");
    setting.add("keys", "d", "--join a");
    owner.line("upgrade b --memory 512M").ok();
    owner.line("upgrade c --memory 600M").ok();
    owner.line("stop d").ok();

    // Only `e` is as the backup knew it, and tells of the rest.
    setting.restore();
    owner.line("start keys --name a").fails(0, "missed 1");
    owner.line("stop c").ok();
    let ps = owner.line("ps --json").json();
    let states = Vec::from_iter(ps.as_array().unwrap().iter().map(|it| &it["state"]));
    assert_eq!(states, ["running", "running", "stopped", "stopped", "running"]);
    owner.line("start keys --name c --memory 600M").ok();
    owner.line("upgrade c --memory 700M").ok();
    // This machine has never seen the state of `d`.
    owner.line("start keys --name d").fails(3, "donjon unlock d --restore");
    owner.line("unlock d --restore").ok();
    owner.line("revoke a nginx").ok();
    assert_eq!(["a", "b", "c", "d"].map(|name| holdings(owner, name)), ["local web"; 4]);
}

#[test]
fn the_list_of_members_is_merged_and_says_who_was_not_heard() {
    let setting = Setting::new();
    setting.back_up();
    setting.add("keys", "c", "--join a");
    setting.restore();
    assert_eq!(setting.owner.members("a"), ["a", "b", "c"]);
    setting.owner.line("cluster a").fails(0, "`a` was not heard");
}

#[test]
fn a_restored_owner_lets_no_expelled_node_back_in() {
    let setting = Setting::idle();
    let owner = &setting.owner;
    setting.add("beam", "a", "");
    ["b", "c"].into_iter().for_each(|name| setting.add("beam", name, "--join a"));
    owner.sh("mkdir backup; cp -a home/clusters home/enclaves backup").ok();
    owner.line("expel c").ok();

    owner.sh("rm -r home/clusters home/enclaves; cp -a backup/* home").ok();
    owner.line("expel b").ok();
    let shown = owner.session_with("a").roster().unwrap().verify(&owner.owner_key().public_key());
    assert_eq!(Vec::from_iter(shown.unwrap().members.iter().map(|it| it.name.as_str())), ["a"]);
    assert_eq!(owner.members("a"), ["a"]);
}

#[test]
fn a_lost_ledger_is_rebuilt_from_the_members() {
    let owner = pair();
    let lose = || owner.sh("rm -r home/clusters").ok();
    owner.line("start keys --name c --join a").ok();
    owner.line("key gen old --type p256 --in a").ok();
    for caller in ["apache", "nginx", "stays"] {
        owner.line(&format!("grant a {caller} --allow sign:* --out token")).ok();
    }
    without(&owner, "a", || {
        owner.line("revoke b apache").fails(1, "missed 1");
        owner.line("key delete old --in b").fails(1, "missed 1");
    });

    lose();
    assert!(owner.line("key list --in b").ok().contains("web"));
    assert_eq!(owner.members("b"), ["a", "b", "c"]);
    owner.line("revoke a nginx").ok();
    assert_eq!(["a", "b", "c"].map(|name| holdings(&owner, name)), ["local stays web"; 3]);

    lose();
    owner.line("expel c").ok();
    lose();
    owner.sh("rm home/enclaves/*/roster").ok();
    owner.line("key gen new --type p256 --in b").ok();
    assert_eq!(owner.members("a"), ["a", "b"]);
    let held = ["a", "b", "c"].map(|name| holdings(&owner, name));
    assert_eq!(held, ["local stays new web", "local stays new web", "local web"]);
}

#[test]
fn what_was_changed_in_one_replica_alone_is_spread_and_not_undone() {
    let owner = pair();
    owner.line("key gen old --type p256 --in a").ok();
    owner.line("grant a nginx --allow sign:* --out token").ok();
    // As by a command that was killed, or a library of 0.1.0.
    let mut session = owner.session_with("b");
    session.delete_key("web").unwrap();
    let web = session.generate_key("web", KeyType::Ed25519).unwrap();
    session.delete_key("old").unwrap();
    session.command(donjon_protocol::session::Request::Revoke("nginx".parse().unwrap())).unwrap();

    owner.line("sync a").ok();
    for name in ["a", "b"] {
        assert_eq!(holdings(&owner, name), "local web");
        assert_eq!(owner.session_with(name).key_info("web").unwrap(), web);
    }
}
