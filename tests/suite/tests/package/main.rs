//! The .deb from `make package`, installed by dpkg in a private system that has no checkout.

mod released;

use donjon_test_needs::needs;
use donjon_tests::{Namespaces, Outcome, checkout, package};

const PRELUDE: &str = include_str!("prelude.sh");

struct System(Namespaces);

impl System {
    /// With the package in `/run/donjon.deb`, and not yet installed.
    fn new() -> Self {
        Self::with(&[])
    }

    /// Copies these files into `/run` too, each under the name before it.
    fn with(files: &[(&str, String)]) -> Self {
        let system = Self(Namespaces::boot());
        for (name, source) in files {
            Outcome::of(system.0.enter().args(["/bin/cp", source, &format!("/run/{name}")]), b"")
                .ok();
        }
        let mut prepare = system.0.enter();
        prepare.args(["/bin/bash", "-c", include_str!("prepare.sh"), "prepare"]);
        Outcome::of(prepare.arg(package()).arg(checkout()), b"").ok();
        system
    }

    fn root(&self, script: &str) -> Outcome {
        self.run(&["env", "HOME=/run/root"], script)
    }

    fn user(&self, script: &str) -> Outcome {
        self.run(&["runuser", "--user", "newcomer", "--"], script)
    }

    fn run(&self, wrapper: &[&str], script: &str) -> Outcome {
        let mut command = self.0.enter();
        command.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin").args(wrapper);
        command.args(["timeout", "600", "bash", "-c", &[PRELUDE, script].concat()]);
        Outcome { command: script.into(), ..Outcome::of(&mut command, b"") }
    }
}

#[needs(root, package)]
#[test]
fn an_ordinary_user_runs_a_release_and_finds_every_library_and_page() {
    let system = System::new();
    system.root("install_package").ok();

    let demo = system.user("/usr/share/doc/donjon/examples/watchlist/demo").ok();
    assert!(demo.contains("the listed number: not found"), "{demo}");

    let start = "cc -shared -fPIC /usr/share/doc/donjon/examples/counter/counter.c -o counter.so
        donjon start native --name counter; donjon deploy counter counter.so";
    system.user(start).ok();
    let c = format!(
        "cc -x c - $(pkg-config --cflags --libs donjon) <<'END'\n{}END\n./a.out",
        include_str!("count.c")
    );
    assert_eq!(system.user(&c).ok(), "5");
    let erlang = r#"erl -noshell -eval '{ok, E} = donjon:connect(counter),
        io:format("~p", [donjon:call(E, increment, [2])]), halt().'"#;
    assert_eq!(system.user(erlang).ok(), "{ok,7}");
    let lua = r#"echo 'return { twice = function(n) return 2 * n end }' >sums.lua
        for lua in lua5.4 luajit; do $lua -e 'print(require("donjon").wrap("sums").twice(21))'; done"#;
    assert_eq!(system.user(lua).ok(), "42\n42");

    let pages = r#"commands() { donjon "$@" --help | sed -n 's/^  \([a-z][a-z-]*\)  .*/\1/p' | grep -vx help; }
        { commands; commands key | sed s/^/key-/; } | while read -r page; do man -w donjon-$page; done"#;
    assert!(system.user(pages).ok().contains("/usr/share/man/man1/donjon-key-import.1.gz"));
    let page = system.user("man --warnings donjon-key-import");
    assert!(page.stdout.contains("--passin") && page.stderr.is_empty(), "{page:?}");

    let dead_links = r#"find /usr/share/doc/donjon -name '*.md' -exec grep -oHP '\]\(\K[^)#:]+(?=[)#])' {} + |
        while IFS=: read -r page target; do test -e "${page%/*}/$target" || echo "$page: $target"; done"#;
    assert_eq!(system.user(dead_links).ok(), "");

    let bash = r#". /usr/share/bash-completion/completions/donjon
        COMP_WORDS=(donjon key imp) COMP_CWORD=2; _donjon donjon imp key; echo "${COMPREPLY[@]}""#;
    assert_eq!(system.user(bash).ok(), "import");
    let fish = "fish -c 'complete --do-complete \"donjon key imp\"' | cut -f 1";
    assert_eq!(system.user(fish).ok(), "import");
    let zsh =
        "zsh -c 'autoload compinit; compinit -u; autoload +X _donjon && echo $_comps[donjon]'";
    assert_eq!(system.user(zsh).ok(), "_donjon");

    let verify = "systemd-analyze verify --man=no --recursive-errors=no \
        donjon-serve.service donjon-launch@a.service donjon-store@a.service \
        donjon-coordinator.service donjon-ids.socket donjon-ids@a.service; id -un donjon";
    assert_eq!(system.root(verify).ok(), "donjon");
    let notices = system.user("cat /usr/share/doc/donjon/copyright").ok();
    for holder in ["Lua.org, PUC-Rio", "Amazon.com", "OpenSSL", "Mozilla Public License"] {
        assert!(notices.contains(holder), "{holder}");
    }
}

#[needs(root, package)]
#[test]
fn a_key_of_nginx_moves_into_the_store_and_outlives_the_package() {
    let system = System::new();
    system.root(include_str!("site.sh")).ok();
    assert_eq!(system.root("visit").ok(), "hello");

    system.root("install_package; donjon system install --module /bin/sh").fails(1, "its own");
    assert!(system.root("move_key_into_store; visit").ok().ends_with("hello"));
    let copies = "find /usr/local/{bin,lib} /etc/systemd -maxdepth 2 -name 'donjon*'";
    assert_eq!(system.root(copies).ok(), "");

    // An upgrade leaves the store running, until root asks for the new version.
    let store = || system.root("pgrep -u donjon-keys").ok();
    let first = store();
    let upgrade = system.root("install_package; visit").ok();
    assert!(upgrade.contains("system install --name keys") && upgrade.ends_with("hello"));
    assert_eq!(store(), first);
    assert!(system.root("donjon system install; visit").ok().ends_with("hello"));
    assert_ne!(store(), first);

    let purge = system.root("donjon stop keys; dpkg --purge donjon").ok();
    assert!(purge.contains("kept /var/lib/donjon-store"), "{purge}");
    assert_eq!(system.root("find /run/layers/usr/upper -name '*donjon*' ! -type c").ok(), "");
    system.root("while pgrep -u donjon-keys; do sleep 0.05; done; visit").fails(35, "curl");
    let back = "install_package; donjon system install; restart_nginx; visit";
    assert!(system.root(back).ok().ends_with("hello"));
}

#[needs(root, package)]
#[test]
fn the_package_takes_over_a_store_that_was_installed_without_it() {
    let system = System::new();
    let loose = "dpkg-deb --extract /run/donjon.deb loose
        loose/usr/bin/donjon system install --module loose/usr/lib/donjon/libdonjon_pkcs11.so
        donjon key gen web --type p256 >/dev/null";
    system.root(loose).ok();
    let public = system.root("donjon key pub web").ok();
    let launcher = "ps -o args= -p $(pgrep --oldest -u donjon-keys) | cut -d ' ' -f 1";
    assert_eq!(system.root(launcher).ok(), "/usr/local/lib/donjon/donjon");

    system.root("install_package; /usr/bin/donjon system install").ok();
    assert_eq!(system.root(launcher).ok(), "/usr/bin/donjon");
    assert_eq!(system.root("command -v donjon").ok(), "/usr/bin/donjon");
    assert_eq!(system.root("find /etc/systemd /etc/pkcs11 -name 'donjon*'").ok(), "");
    assert_eq!(system.root("donjon key pub web").ok(), public);
}

/// A package of one file stands in for AppArmor 4.
#[needs(root, package)]
#[test]
fn the_apparmor_profile_is_there_from_when_apparmor_can_read_it() {
    let system = System::new();
    let profiles = "find /etc -path '/etc/apparmor.d/donjon*' -printf %l";
    system
        .root("mkdir -p /etc/apparmor.d/abi; touch /etc/apparmor.d/abi/3.0; install_package")
        .ok();
    assert_eq!(system.root(profiles).ok(), "");

    let newer = r"mkdir -p four/{DEBIAN,etc/apparmor.d/abi}; touch four/etc/apparmor.d/abi/4.0
        echo /etc/apparmor.d/abi/4.0 >four/DEBIAN/conffiles
        printf '%s\n' 'Package: four' 'Version: 4' 'Architecture: all' >four/DEBIAN/control
        dpkg-deb --build four; dpkg --install four.deb; cat /etc/apparmor.d/donjon";
    assert!(system.root(newer).ok().contains("profile donjon /usr/bin/donjon "));
    system.root("install_package; test -e /etc/apparmor.d/donjon; dpkg --remove donjon").ok();
    assert_eq!(system.root(profiles).ok(), "");
}
