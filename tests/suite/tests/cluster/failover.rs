//! Callers keep signing while replicas are killed, cut off and upgraded.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use donjon_client::{Client, Options};
use donjon_session::Caller;
use donjon_session::record::Trust;
use donjon_test_needs::needs;
use donjon_tests::{Process, built, checkout, eventually};

use crate::farm::{Farm, NAMES, Owner};

/// It has the token in that file of the owner's, and the address of the first host alone.
pub fn caller(farm: &Farm, token: &str) -> Caller {
    let trust = Trust { simulated_host: farm.hosts[0].key.parse().ok(), ..Trust::default() };
    let token = std::fs::read_to_string(farm.path(token)).unwrap();
    Caller::with_token(&token).unwrap().at(&farm.hosts[0].address).trusting(trust)
}

/// Threads of this program, and the PKCS#11 module in another. Any failed request ends them.
struct Load {
    threads: Vec<(Arc<AtomicUsize>, JoinHandle<()>)>,
    module: Process,
    _machine: Owner,
}

fn keep_signing(mut client: Client, count: Arc<AtomicUsize>) {
    let public = client.key("web").unwrap().spki.to_vec();
    let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, public);
    while Arc::strong_count(&count) > 1 {
        public.verify(b"message", &client.sign("web", b"message").unwrap()).unwrap();
        count.fetch_add(1, Relaxed);
        thread::sleep(Duration::from_millis(2));
    }
}

impl Load {
    fn start(farm: &Farm) -> Self {
        let (machine, host) = (Owner::default(), &farm.hosts[0]);
        let trust = format!("--token {} --trust-simulated {}", farm.path("token"), host.key);
        machine.line(&format!("connect a {} {trust}", host.address)).ok();
        let source = checkout().join("tests/suite/tests/cluster/signer.c");
        let flags = "-Wall -Werror -pthread -I/usr/include/p11-kit-1 -o signer";
        machine.sh(&format!("cc {flags} '{}' -lcrypto -ldl", source.display())).ok();
        let mut module = Command::new(machine.path("signer"));
        module.env_clear().env("DONJON_HOME", machine.home());
        module.env("PKCS11_MODULE_PATH", built("libdonjon_pkcs11.so"));
        let module = Process(module.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());

        let options = Options::with_token(&std::fs::read_to_string(farm.path("token")).unwrap());
        let options = options.at(&host.address).trust_simulated(host.key.parse().unwrap());
        let threads = NAMES.map(|_| {
            let (client, count) = (options.connect().unwrap(), Arc::<AtomicUsize>::default());
            (count.clone(), thread::spawn(move || keep_signing(client, count)))
        });
        Self { threads: threads.into(), module, _machine: machine }
    }

    #[track_caller]
    fn assert_goes_on(&mut self) {
        for (count, thread) in &self.threads {
            let goal = count.load(Relaxed) + 20;
            eventually("a thread signs", || {
                assert!(!thread.is_finished(), "a request failed");
                (count.load(Relaxed) >= goal).then_some(())
            });
        }
        let (module, mut answer) = (&mut self.module.0, String::new());
        let _ = writeln!(module.stdin.as_ref().unwrap());
        BufReader::new(module.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        assert_eq!(answer, "signing\n");
    }
}

#[needs(root)]
#[test]
fn no_request_fails_and_no_key_is_lost() {
    let mut farm = Farm::of("keys", &[]);
    farm.line("key gen web --type p256 --in a").ok();
    farm.line("grant a nginx --allow sign:* --out token").ok();
    let caller = caller(&farm, "token");
    let mut reached = BTreeSet::new();
    eventually("sessions are spread over all", || {
        reached.insert(caller.connect().unwrap().attested().identity.name.clone());
        (reached.len() == NAMES.len()).then_some(())
    });
    let mut load = Load::start(&farm);
    load.assert_goes_on();

    // The replica that made this key dies, and then the one that callers were told of falls silent.
    farm.line("key gen acknowledged --type p256 --in b").ok();
    let public = farm.line("key pub acknowledged --in b").ok();
    farm.kill(1);
    load.assert_goes_on();
    assert_eq!(farm.line("key pub acknowledged --in b").ok(), public);
    farm.network.cut_off(0);
    load.assert_goes_on();

    // Whoever has signed since is with the third.
    farm.serve(1, &[]);
    farm.network.heal(0);
    farm.line("sync a").ok();
    farm.kill(2);
    load.assert_goes_on();
    farm.serve(2, &[]);

    for name in NAMES {
        farm.line(&format!("upgrade {name} --memory 768M")).ok();
        load.assert_goes_on();
    }
    let keys =
        NAMES.map(|name| farm.session_with(name).key_info("acknowledged").unwrap().fingerprint());
    assert!(keys.iter().all(|key| *key == keys[0]));
    assert_eq!(farm.line("key pub acknowledged --in c").ok(), public);
}
