//! Enclaves that the first release has started, under this release's package.

use donjon_test_needs::needs;
use donjon_tests::{checkout, release};

use crate::System;

const SCRIPT: &str = include_str!("released.sh");
const KEEPERS: [(&str, &str); 2] = [
    ("keeper.erl", include_str!("../../../formats/sources/keeper.erl")),
    ("keeper.c", include_str!("../../../formats/sources/keeper.c")),
];

#[needs(root, package, releases)]
#[test]
#[ignore = "it needs the first release's package: run make test-upgrade"]
fn running_enclaves_of_every_kind_lose_nothing_through_the_upgrade_steps() {
    let first = checkout().join("target/released/donjon.deb").display().to_string();
    let system =
        System::with(&[("first.deb", first), ("shop.tar.gz", release("shop-debian-bare"))]);
    let user = |commands: &str| system.user(&format!("{SCRIPT}\n{commands}"));
    system.root(include_str!("site.sh")).ok();
    system.root("dpkg --install /run/first.deb; move_key_into_store").ok();
    assert_eq!(user("donjon --version").ok(), "donjon 0.1.0");
    for (name, text) in KEEPERS {
        user(&format!("cat >{name} <<'END'\n{text}END")).ok();
    }
    user("start_all").ok();
    let (stored, enclaves) = (user("show_all").ok(), user("pids").ok());
    for words in ["one TWO", "12 apples", "from lua", "pinned beam", "pinned lua", "hello"] {
        assert!(stored.contains(words), "{words}: {stored}");
    }
    let assert_nothing_is_lost = |when: &str| {
        assert_eq!(user("show_all").ok(), stored, "{when}");
        assert_eq!(system.root("visit").ok(), "hello", "{when}");
    };

    user("donjon sync keys").ok();
    system.root("install_package").ok();
    assert_eq!(user("donjon --version").ok(), concat!("donjon ", env!("CARGO_PKG_VERSION")));
    assert_nothing_is_lost("under the first release's launchers");
    assert_eq!(user("pids").ok(), enclaves);

    user("donjon doctor; restart_server; restart_all").ok();
    assert_nothing_is_lost("with the first release's bundles under new launchers");

    user("upgrade_all").ok();
    system.root("donjon system install").ok();
    assert_nothing_is_lost("after the upgrades");
    for pinned in ["pinned-beam", "pinned-lua", "pinned-native"] {
        user(&format!("donjon upgrade {pinned}")).fails(1, "pinned");
    }

    // A pinned enclave's bundle cannot be made again, so it must not depend on the cache.
    user("restart_server; restart_all 'rm -r ~/.local/state/donjon/cache'").ok();
    system.root("restart_nginx").ok();
    assert_nothing_is_lost("after a restart");
    assert_eq!(user("donjon call shop os:cmd '[101, 99, 104, 111]'").ok(), "[10]");
}
