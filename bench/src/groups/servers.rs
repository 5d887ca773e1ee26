//! nginx and Apache with their key in the store, against the same with the key in a file.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use donjon_tests::{built, eventually, free_port, signal};

use super::STEADY;
use super::tls::client::Client;
use crate::figure::{Unit, in_turns, print, seconds};
use crate::rig::{Rig, run};

/// Labels, and how `openssl req` makes each.
const KEYS: [(&str, &str); 2] =
    [("RSA-2048", "-newkey rsa:2048"), ("P-256", "-newkey ec -pkeyopt ec_paramgen_curve:P-256")];
/// At least this share of the handshakes that a key in a file gives.
const HANDSHAKES: f64 = 0.93;

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Nginx,
    Apache,
}

#[derive(Clone, Copy, PartialEq)]
enum Keeper {
    Store,
    File,
}

pub fn measure(rig: &Rig) {
    rig.heading("Web servers: time for each request, with 8 clients on the same machine");
    rig.launch("start", &["keys", "--name", "keys"]);
    rig.machine.file("small", [b'x'; 1024]);
    for (key, making) in KEYS {
        let request = format!(
            "req -x509 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost \
             -addext basicConstraints=CA:FALSE {making} -keyout {key}.key -out {key}.crt"
        );
        run(rig.program("openssl").args(request.split(' ')));
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key")]).ok();
    }
    for (program, name) in [(Program::Nginx, "nginx"), (Program::Apache, "Apache")] {
        for (key, _) in KEYS {
            let [ours, peer] =
                [Keeper::Store, Keeper::File].map(|it| Server::start(rig, program, key, it));
            let client = Client::new(rig, key, false);
            let compare = |what: String, amount, most, load: fn(&Client, u16, usize)| {
                let amount = rig.amount(amount) as usize;
                let each = |it: &Server| seconds(|| load(&client, it.port, amount)) / amount as f64;
                let samples = in_turns(rig.rounds(9), || each(&ours), || each(&peer));
                print(&what, "key in a file", &samples, Unit::Seconds, rig.target(most));
            };
            compare(format!("{name}, {key} handshake"), 500, 1.0 / HANDSHAKES, Client::visits);
            if key == KEYS[0].0 {
                compare(format!("{name}, kept alive"), 8000, STEADY, Client::requests);
            }
        }
    }
}

struct Server {
    child: Child,
    port: u16,
}

impl Server {
    fn start(rig: &Rig, program: Program, key: &str, keeper: Keeper) -> Self {
        let (folder, port) = (rig.machine.path(""), free_port());
        let (configuration, line): (_, &[&str]) = match program {
            Program::Nginx => (nginx(&folder, port, key, keeper), &["/usr/sbin/nginx", "-c"]),
            Program::Apache => {
                (apache(&folder, port, key, keeper), &["/usr/sbin/apache2", "-DFOREGROUND", "-f"])
            }
        };
        // Seeing that it is not root, a server keeps its user, who can reach the store.
        let mut command = rig.program("unshare");
        command.args(["--map-user=65534", "--map-group=65534"]).args(line);
        command.arg(rig.machine.file(&format!("{port}.conf"), configuration));
        command.env("DONJON_HOME", rig.machine.home());
        command.env("PKCS11_MODULE_PATH", built("libdonjon_pkcs11.so"));
        // Apache ends by signalling its whole group.
        let child = command.process_group(0).stdin(Stdio::null()).spawn().unwrap();
        let mut server = Self { child, port };
        eventually("the server listens", || {
            assert!(server.child.try_wait().unwrap().is_none(), "{command:?} has ended");
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        signal(self.child.id(), "TERM");
        let _ = self.child.wait();
    }
}

fn nginx(folder: &str, port: u16, key: &str, keeper: Keeper) -> String {
    let (engine, source) = match keeper {
        Keeper::Store => ("ssl_engine pkcs11;", format!("engine:pkcs11:{}", uri(key))),
        Keeper::File => ("", format!("{folder}/{key}.key")),
    };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|it| format!("{it}_temp_path {folder};")).concat();
    format!(
        r#"{engine} env DONJON_HOME; daemon off; worker_processes auto;
        pid {folder}/{port}.pid; error_log stderr;
        events {{}}
        http {{
            {temporary} access_log off; keepalive_requests 1000000;
            server {{
                listen 127.0.0.1:{port} ssl reuseport; root {folder};
                ssl_protocols TLSv1.3;
                ssl_certificate {folder}/{key}.crt; ssl_certificate_key "{source}";
            }}
        }}"#
    )
}

fn apache(folder: &str, port: u16, key: &str, keeper: Keeper) -> String {
    let source = if keeper == Keeper::Store { uri(key) } else { format!("{folder}/{key}.key") };
    let modules = ["mpm_event", "authz_core", "ssl"]
        .map(|it| format!("LoadModule {it}_module /usr/lib/apache2/modules/mod_{it}.so\n"))
        .concat();
    format!(
        r#"{modules}
        ServerName localhost
        DefaultRuntimeDir {folder}
        PidFile {folder}/{port}.pid
        ErrorLog {folder}/{port}.log
        DocumentRoot {folder}
        Listen 127.0.0.1:{port}
        MaxKeepAliveRequests 0
        SSLEngine on
        SSLProtocol TLSv1.3
        SSLCertificateFile {folder}/{key}.crt
        SSLCertificateKeyFile "{source}""#
    )
}

fn uri(key: &str) -> String {
    format!("pkcs11:token=keys;object={key}")
}
