//! Signing through PKCS#11, beside OpenSSL in process, SoftHSM2, and SoftHSM2 behind p11-kit.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Command, Stdio};

use donjon_tests::{built, eventually};

use super::Group;
use crate::figure::{Target, Unit};
use crate::process::{Process, cpu_seconds, run};
use crate::rig::Rig;
use crate::samples::Samples;

/// Labels, how `openssl genpkey` makes each, and the least share of OpenSSL's speed.
const KEYS: [(&str, &str, f64); 3] = [
    ("RSA-2048", "RSA -pkeyopt rsa_keygen_bits:2048", 0.96),
    ("RSA-4096", "RSA -pkeyopt rsa_keygen_bits:4096", 0.96),
    ("P-256", "EC -pkeyopt group:P-256", 1.1),
];
const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";
/// Short, since the speed of a shared core changes several times a second.
const ROUND_SECONDS: f64 = 0.04;
/// Where the signature is nearly all of the cost, the two transports differ only by noise.
const NOISE: f64 = 1.02;

#[derive(Clone, Copy, PartialEq)]
enum Provider {
    Ring,
    Socket,
    OpenSsl,
    SoftHsm,
    P11Kit,
}

const PROVIDERS: [(Provider, &str); 5] = [
    (Provider::Ring, "the ring"),
    (Provider::Socket, "our socket"),
    (Provider::OpenSsl, "OpenSSL in process"),
    (Provider::SoftHsm, "SoftHSM2"),
    (Provider::P11Kit, "SoftHSM2 behind p11-kit"),
];

pub const GROUP: Group = Group {
    name: "pkcs11",
    title: "Signing through PKCS#11",
    about: "The time of one signature, over the ring, with the audit log on. CPU time is that of \
            the signers and the store together; a signer spins while it waits. Against our own \
            socket, 2% is allowed for noise.",
    measure,
};

fn measure(rig: &Rig) {
    prepare(rig);
    let p11_kit = serve_softhsm(rig);
    let servers = [rig.machine.pid("keys"), p11_kit.0.id()];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);

    for (signers, load) in [(1, "one signer, a core free"), (cores, "a signer for each core")] {
        rig.table(load);
        for (key, _, share) in KEYS {
            let [wall, cpu] = compare(rig, key, signers, servers);
            for (peer, (provider, name)) in PROVIDERS.into_iter().enumerate().skip(1) {
                let target = match (provider, signers == 1) {
                    (Provider::OpenSsl, true) => Target::Ratio(1.0 / share),
                    (Provider::SoftHsm | Provider::P11Kit, false) => Target::Ratio(1.0),
                    (Provider::Socket, false) => Target::Ratio(NOISE),
                    _ => Target::None,
                };
                rig.record(
                    key,
                    name,
                    &[wall[0].clone(), wall[peer].clone()],
                    Unit::Seconds,
                    target,
                );
            }
            let peer = if signers == 1 { Provider::OpenSsl } else { Provider::SoftHsm } as usize;
            let (what, samples) = (format!("{key}, CPU time"), [cpu[0].clone(), cpu[peer].clone()]);
            rig.record(&what, PROVIDERS[peer].1, &samples, Unit::Seconds, Target::None);
        }
    }
}

/// Gives the store and SoftHSM2 the same keys, and builds the signer.
fn prepare(rig: &Rig) {
    let shell = |line: &str| run(program(rig, "sh").args(["-ec", line]));
    rig.machine.file("signer.c", include_str!("../../c/signer.c"));
    rig.machine
        .file("softhsm.conf", format!("directories.tokendir = {}", rig.machine.path("tokens")));
    shell("cc -O2 -I/usr/include/p11-kit-1 -o signer signer.c -lcrypto -ldl");
    shell("mkdir tokens; softhsm2-util --init-token --free --label peer --pin 1234 --so-pin 1234");
    rig.launch("start", &["keys", "--name", "keys"]);
    for (id, (key, making, _)) in KEYS.into_iter().enumerate() {
        shell(&format!(
            "openssl genpkey -algorithm {making} -out {key}.key
             softhsm2-util --import {key}.key --token peer --label {key} --id 0{id} --pin 1234"
        ));
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key")]).ok();
    }
}

fn program(rig: &Rig, name: &str) -> Command {
    let mut command = rig.program(name);
    command.env("DONJON_HOME", rig.machine.home());
    command.env("SOFTHSM2_CONF", rig.machine.path("softhsm.conf"));
    command.env("P11_KIT_SERVER_ADDRESS", format!("unix:path={}", rig.machine.path("p11-kit")));
    command
}

fn serve_softhsm(rig: &Rig) -> Process {
    let (mut server, socket) = (program(rig, "p11-kit"), rig.machine.path("p11-kit"));
    server.args(["server", "-f", "--provider", SOFTHSM, "-n", &socket, "pkcs11:token=peer"]);
    let server = Process::start(server.stdout(Stdio::null()));
    eventually("p11-kit listens", || std::os::unix::net::UnixStream::connect(&socket).ok());
    server
}

/// Wall and CPU time for each signature, for each provider. They take turns to go first.
fn compare(rig: &Rig, key: &str, signers: usize, servers: [u32; 2]) -> [[Samples; 5]; 2] {
    let mut sides: [Vec<_>; 5] = PROVIDERS
        .map(|(provider, _)| (0..signers).map(|_| Signer::start(rig, provider, key)).collect());
    let [mut wall, mut cpu] = <[[Samples; 5]; 2]>::default();
    for round in 0..=rig.rounds(61) {
        for side in (round..).take(sides.len()).map(|side| side % PROVIDERS.len()) {
            let team = &mut sides[side];
            let signers = team.iter().map(|signer| signer.process.0.id());
            let processes: Vec<_> = signers.chain(servers).collect();
            let spent = || processes.iter().copied().map(cpu_seconds).sum::<f64>();

            let before = spent();
            team.iter_mut().for_each(|it| it.begin(if rig.quick { 0.01 } else { ROUND_SECONDS }));
            let results: Vec<_> = team.iter_mut().map(Signer::finish).collect();
            // The first round warms up.
            if round > 0 {
                cpu[side].0.push((spent() - before) / results.iter().map(|it| it[0]).sum::<f64>());
                wall[side].0.push(1.0 / results.iter().map(|it| it[0] / it[1]).sum::<f64>());
            }
        }
    }
    [wall, cpu]
}

struct Signer {
    process: Process,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Signer {
    fn start(rig: &Rig, provider: Provider, key: &str) -> Self {
        let module = match provider {
            Provider::Ring | Provider::Socket => built("libdonjon_pkcs11.so"),
            Provider::OpenSsl => "openssl".into(),
            Provider::SoftHsm => SOFTHSM.into(),
            Provider::P11Kit => {
                format!("/usr/lib/{}-linux-gnu/pkcs11/p11-kit-client.so", std::env::consts::ARCH)
            }
        };
        let mut command = program(rig, &rig.machine.path("signer"));
        command.env("DONJON_TRANSPORT", if provider == Provider::Socket { "socket" } else { "" });
        command.args([&module, key]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut signer = Self { process: Process(child), answers };
        // It has logged in before the next one starts.
        signer.begin(0.0);
        signer.finish();
        signer
    }

    fn begin(&mut self, seconds: f64) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{seconds}").unwrap();
    }

    /// The number of signatures, and their seconds.
    fn finish(&mut self) -> [f64; 2] {
        let answer = self.answers.next().expect("the signer lives").unwrap();
        <[&str; 2]>::from(answer.split_once(' ').unwrap()).map(|it| it.parse().unwrap())
    }
}
