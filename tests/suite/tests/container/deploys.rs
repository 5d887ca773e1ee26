//! What lasts from one image to the next, and an operator's commands.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use donjon_test_needs::needs;
use donjon_tests::{CoordinatorHost, Machine, Process, Random, eventually, kill};
use serde_json::json;

use crate::images::{Layer, save};
use crate::shop::{Shop, ask};

#[needs(linux, root, guest)]
#[test]
fn volumes_outlive_images_and_other_writes_last_until_the_next() {
    let shop = Shop::open();
    shop.sh("echo a > /data/a; echo b > /var/stock/b; chown 5:6 /var/stock/b; echo c > /www/c
        echo ' changed' >> /www/index.html; mv /www/only-in-1 /data/moved")
        .ok();
    shop.sh("rm -r /var/stock").fails(1, "busy");
    shop.sh("echo b > /var/stock/b; chown 5:6 /var/stock/b; echo more > /var/stock/first").ok();
    shop.line("stop shop").ok();
    shop.line("start container --name shop").ok();
    shop.deploy(&["--env", "COLOUR=red"]).ok();
    assert_eq!(shop.page(), "1 changed");
    assert_eq!(shop.sh("cat /www/c; echo $COLOUR").ok(), "c\nred");

    // By the last of these, the first image's own layer is gone.
    for (version, changes) in [("2", json!({})), ("3", json!({})), ("4", json!({}))] {
        shop.deploy(&[&shop.image(version, changes)]).ok();
        assert_eq!(shop.page(), version);
        let seen = shop.sh("ls /www; cat /data/a /var/stock/b /var/stock/first; echo $COLOUR
            stat -c %u:%g /var/stock /var/stock/b; cat /data/moved");
        let expected = "a\nb\nmore\nred\n1001:1001\n5:6\nof 1";
        assert_eq!(seen.ok(), format!("index.html\nonly-in-{version}\n{expected}"));
    }
    let status = shop.status();
    assert_eq!([&status["release"], &status["version"]], ["shop", "4"]);
}

#[needs(linux, root, guest)]
#[test]
fn a_volume_covers_only_what_its_image_declares() {
    let shop = Shop::start("");
    shop.file("key", "secret");
    let nested = || json!({ "Volumes": { "/var": {}, "/var/stock": {}, "/www": {} } });
    shop.deploy(&["--file", "key", &shop.image("1", nested())]).ok();
    shop.sh("rm /var/stock/first; touch /var/own; echo mine > /www/index.html").ok();
    let handed_over = "chown 5:6 /data/key; chmod 600 /data/key; stat -c '%u %a' /data/key";
    assert_eq!(shop.sh(handed_over).ok(), "5 600");

    shop.deploy(&[&shop.image("2", json!({}))]).ok();
    assert_eq!(shop.page(), "2");
    assert!(shop.line("logs shop").ok().contains("`/www` is no volume in this image"));
    shop.sh("rm /var/stock/first").ok();
    shop.deploy(&[&shop.image("3", nested())]).ok();
    assert_eq!(shop.page(), "mine");
    assert_eq!(shop.sh("stat -c %u /var/own /var/stock").ok(), "0\n1001");
    shop.sh("echo to-the-log > /proc/1/fd/1").ok();
    eventually("it is logged", || shop.line("logs shop").ok().find("to-the-log"));
}

#[needs(linux, root, guest)]
#[test]
fn a_redeploy_reads_and_sends_only_the_layers_that_changed() {
    let (shop, fresh) = (Shop::start(""), Shop::start(""));
    let second = shop.image("2", json!({}));
    let mut archive = fs::read(&second).unwrap();
    let middle_of_busybox = archive.len() / 2;
    archive[middle_of_busybox] ^= 1;
    fs::write(&second, archive).unwrap();
    fresh.deploy(&[&second]).fails(1, "shop-2.tar");
    assert_eq!(fresh.status()["release"], json!(null));

    shop.deploy(&[&shop.image("1", json!({}))]).ok();
    shop.deploy(&[&second]).ok();
    assert_eq!(shop.page(), "2");
}

#[needs(linux, root, guest)]
#[test]
fn a_failed_image_gives_way_and_rollbacks_go_both_ways() {
    let shop = Shop::open();
    shop.sh("echo old > /data/note; echo mine > /www/mine").ok();
    let spoil = json!({ "Cmd": ["sh", "-c", "echo new > /data/note; echo it broke; exit 7"] });
    let failed = shop.deploy(&[&shop.image("bad", spoil)]);
    failed
        .fails(1, "what ran before is back: the workload exited with status 7")
        .fails(1, "it broke");
    let notes = "cat /data/note /www/mine /.donjon-set-aside/data/note";
    assert_eq!((shop.page(), shop.sh(notes).ok()), ("1".into(), "old\nmine\nnew".into()));
    shop.sh("ls /.donjon-set-aside/.donjon-image").fails(1, "denied");
    shop.deploy(&[&shop.image("none", json!({ "Cmd": ["absent"] }))])
        .fails(1, r#"cannot run "absent""#);
    shop.deploy(&[&shop.image("who", json!({ "User": "eve" }))]).fails(1, "not in /etc/passwd");

    let (second, url) = (shop.image("2", json!({})), format!("http://localhost:{}/", shop.port));
    shop.deploy(&[
        "--before",
        "grep nameserver /etc/resolv.conf && cat /www/index.html >> /data/note",
        "--check",
        &url,
        &second,
    ])
    .ok();
    shop.line("rollback shop").ok();
    assert_eq!((shop.page(), shop.sh("cat /data/note").ok()), ("1".into(), "old\n2".into()));
    shop.sh("echo later > /data/note").ok();
    shop.line("rollback shop --with-data").ok();
    assert_eq!((shop.page(), shop.sh("cat /data/note").ok()), ("2".into(), "old\n2".into()));
}

#[needs(linux, root, guest)]
#[test]
fn a_command_that_opens_no_published_port_gives_way() {
    let shop = Shop::start("");
    let (image, port) = (shop.image("1", json!({})), shop.port.to_string());
    shop.deploy(&[&image, "--", "httpd", "-f", "-p", &port, "-h", "/var/stock"]).ok();
    shop.deploy(&[&image, "--", "httpd", "-f", "-p", "1"])
        .fails(1, "listens on no port of --allow-listen");
    assert_eq!(ask(shop.port, "GET /first HTTP/1.0\r\n\r\n").unwrap(), "from 1");
}

#[needs(linux, root, guest)]
#[test]
fn no_visitor_is_turned_away_by_a_deploy_or_a_restart() {
    let shop = Shop::open();
    let slow = format!("sleep 1; exec httpd -f -p {} -h /www", shop.port);
    // Its parent ends first, and its children finish the requests that they have accepted.
    let graceful = format!("trap 'kill $!; sleep 1; exit' TERM; ({slow}) & wait");
    shop.deploy(&[&shop.image("2", json!({ "Cmd": ["sh", "-c", graceful] }))]).ok();
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            shop.line("restart shop").ok();
            shop.deploy(&[&shop.image("3", json!({ "Cmd": ["sh", "-c", slow] }))]).ok();
        });
        while !operator.is_finished() {
            assert!(["2", "3"].contains(&&*shop.page()));
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    assert_eq!(shop.page(), "3");
}

#[needs(linux, root, guest)]
#[test]
fn the_health_check_decides_a_deploy_and_shows_in_the_status() {
    let shop = Shop::start("");
    let image = |version, test| {
        let check = json!({ "Test": ["CMD-SHELL", test], "Interval": 200_000_000, "Retries": 2 });
        shop.image(version, json!({ "Healthcheck": check }))
    };
    shop.deploy(&[&image("1", "test ! -e /data/ill")]).ok();
    let ill = shop.deploy(&[&image("2", "echo no database; exit 3")]);
    ill.fails(1, "HEALTHCHECK exited with status 3").fails(1, "no database");
    assert_eq!(shop.status()["health"], "healthy");
    shop.sh("touch /data/ill").ok();
    eventually("it is unhealthy", || (shop.status()["health"] == "unhealthy").then_some(()));
    assert_eq!(shop.page(), "1");
    shop.sh("rm /data/ill").ok();
    eventually("it is healthy", || (shop.status()["health"] == "healthy").then_some(()));
    assert!(shop.line("logs shop").ok().contains("the container is healthy again"));
}

#[needs(linux, root, guest)]
#[test]
fn a_deploy_takes_the_place_of_one_that_hangs() {
    let shop = Shop::open();
    let first = shop.image("hangs", json!({}));
    let mut hanging =
        shop.command(&["deploy", "shop", "--before", "echo begun; sleep 999", &first]);
    let _hanging = Process::spawn(hanging.stderr(Stdio::null()));
    eventually("it hangs", || shop.line("logs shop").ok().contains("begun").then_some(()));
    shop.deploy(&[&shop.image("2", json!({}))]).ok();
    assert_eq!(shop.page(), "2");
}

#[needs(linux, root, guest)]
#[test]
fn a_signal_that_the_entry_script_swallows_reaches_the_server() {
    let owner = Machine::default();
    let script = "#!/bin/sh\ntrap 'go=1' USR1; until [ $go ]; do sleep 0.1; done; exec sleep 999\n";
    let layer =
        Layer::new().entry(tar::EntryType::Regular, "bin/entry", 0o755, "", script.as_bytes());
    let config = json!({ "Entrypoint": ["entry"], "StopSignal": "SIGUSR1" });
    owner.line("start container --name app").ok();
    owner.donjon(&["deploy", "app", &save(&owner, "app:1", config, &[&layer.finish()])]).ok();
    // A stop that has to kill fails.
    owner.line("stop app").ok();
    assert!(owner.line("logs app").ok().contains("the enclave was stopped"));
}

#[needs(linux, root, guest)]
#[test]
fn files_copies_and_notices_are_as_for_a_release() {
    let shop = Shop::start("");
    shop.file("settings", "given");
    shop.deploy(&["--file", "settings"]).ok();
    shop.line("cp settings shop:early").fails(1, "no image yet");
    let changes = json!({ "User": "ada", "WorkingDir": "/new", "ExposedPorts": { "81/tcp": {}, "53/udp": {} } });
    let notices = shop.deploy(&[&shop.image("1", changes)]).stderr;
    assert!(notices.contains("exposes 53/udp,81, which `shop` does not publish"), "{notices}");
    assert_eq!(
        shop.sh("id -u; pwd; touch /data/own; cat /data/settings").ok(),
        "1001\n/new\ngiven"
    );
    assert_eq!(shop.sh("echo again > /dev/stdout").ok(), "again");

    shop.line("cp settings shop:/etc/copied").ok();
    shop.line("cp shop:/www pages").ok();
    shop.line("cp shop:settings back").ok();
    assert_eq!(shop.sh("cat /etc/copied").ok(), "given");
    let read = |name| fs::read_to_string(shop.path(name)).unwrap();
    assert_eq!([read("pages/index.html"), read("back")], ["1", "given"]);
    shop.line("exec shop -- absent").fails(127, "cannot run");
    shop.sh(r"printf '#!/bin/sh\r\n' > /data/crlf; chmod +x /data/crlf").ok();
    shop.line("exec shop -- /data/crlf").fails(127, "must not end in CRLF");
    shop.deploy(&[&shop.image("1", json!({})), "--", "/data/crlf"])
        .fails(1, "must not end in CRLF");
    shop.deploy(&["--", "httpd", "-f"]).fails(2, "name its image before `--`");
    shop.line("call shop anything").fails(1, "a container enclave has no functions");
    shop.deploy(&["redis:7"]).fails(1, "docker save");
    shop.deploy(&["absent.tar"]).fails(1, "cannot read absent.tar: No such file");
    shop.deploy(&["settings"]).fails(1, "settings is no container image");
    shop.file("app.lua", "return {}");
    shop.deploy(&["app.lua"]).fails(1, "is for a lua enclave");
}

#[needs(linux, root, guest)]
#[test]
fn an_image_and_its_volumes_outlive_a_backup_an_upgrade_and_a_coordinators_unlocking() {
    let shop = Shop::open();
    shop.sh("echo kept > /var/stock/note").ok();
    shop.line("backup shop --out shop.backup").ok();
    shop.line("rm shop --force").ok();
    shop.line("restore shop shop.backup").ok();
    let coordinator = CoordinatorHost::of(&[&shop]);
    shop.line(&format!("upgrade shop --memory 256M --coordinator {}", coordinator.name())).ok();
    shop.sh("echo more >> /var/stock/note").ok();
    let core = shop.pid("shop");
    kill(core);
    eventually("it runs again", || {
        let entry = shop.ps_entry("shop");
        (entry["state"] == "running" && entry["pid"] != core).then_some(())
    });
    assert_eq!(
        (shop.page(), shop.sh("cat /var/stock/note").ok()),
        ("1".into(), "kept\nmore".into())
    );
}

/// The image has so many files that replacing the root takes a good part of a deploy.
#[needs(process, root, guest)]
#[test]
fn a_kill_at_any_moment_of_a_deploy_loses_no_volume() {
    let (owner, mut random) = (Machine::default(), Random(22));
    let many = (0..3000)
        .fold(Layer::new(), |it, number| it.file(&format!("a/{}/{number}", number % 50), ""));
    let many = many.file("a/stock/first", "first\n").finish();
    let config =
        json!({ "Cmd": ["sleep", "999"], "Volumes": { "/a/stock": {}, "/a/stock/inner": {} } });
    let image = save(&owner, "app:1", config, &[&many]);
    let sh = |line| owner.donjon(&["exec", "app", "--", "sh", "-ec", line]).ok();
    owner.line("start container --name app").ok();
    owner.donjon(&["deploy", "app", &image]).ok();
    sh("echo second > /a/stock/inner/second");
    for _ in 0..8 {
        let (core, mut deploy) = (owner.pid("app"), owner.command(&["deploy", "app", &image]));
        let mut deploy = Process::spawn(deploy.stderr(Stdio::null()));
        std::thread::sleep(Duration::from_millis(random.below(300) as u64));
        kill(core);
        deploy.0.wait().unwrap();
        eventually("it runs again", || {
            let entry = owner.ps_entry("app");
            (entry["state"] == "running" && entry["pid"] != core).then_some(())
        });
        let seen = sh("cat /a/stock/first /a/stock/inner/second; find /a -type f | grep -c .");
        assert_eq!(seen, "first\nsecond\n3002");
    }
}

#[needs(linux, root, guest)]
#[test]
fn an_image_need_not_fit_in_memory() {
    let shop = Shop::start("--memory 48M");
    let large = Layer::new().file("large", vec![7; 170 << 20]).finish();
    let config = json!({ "Cmd": ["httpd", "-f", "-p", shop.port.to_string()] });
    let image = save(&shop, "large:1", config, &[&large]);
    shop.deploy(&[&image]).ok();
    assert_eq!(shop.sh("dd if=/large bs=1M skip=169 | tr '\\7' x | head -c 3").ok(), "xxx");
    shop.donjon(&["run", "--memory", "48M", &image]).fails(1, "a run holds its image in memory");
}
