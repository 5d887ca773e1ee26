//! The servers that are compared, and what they have used.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use donjon_tests::{children_of, eventually, free_port, signal};

use crate::rig::{Rig, proc_field};

pub struct Server<'a> {
    pub port: u16,
    pid: u32,
    rig: &'a Rig,
    /// `None` for an enclave.
    child: Option<Child>,
}

impl<'a> Server<'a> {
    pub fn enclave(rig: &'a Rig, key: &str, backend: u16) -> Self {
        let port = free_port();
        let name = format!("tls-{port}");
        rig.launch("start", &["tls", "--name", &name]);
        rig.machine.donjon(&["key", "import", key, &format!("{key}.key"), "--in", &name]).ok();
        let site = format!(
            "listen = '127.0.0.1:{port}'\n[[site]]\nnames = 'localhost'\nkey = '{key}'\n\
             certificate = '{key}.crt'\nbackend = '127.0.0.1:{backend}'"
        );
        rig.machine.donjon(&["deploy", &name, &rig.machine.file("site.toml", site)]).ok();
        Self { port, pid: rig.machine.pid(&name), rig, child: None }
    }

    pub fn nginx_backend(rig: &'a Rig) -> Self {
        let (folder, port) = (rig.machine.path(""), free_port());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|it| format!("{it}_temp_path {folder};")).concat();
        let http = format!(
            "http {{
                {temporary} access_log off; keepalive_requests 1000000; client_max_body_size 0;
                output_buffers 1 256k;
                server {{
                    listen 127.0.0.1:{port} backlog=4096; root {folder};
                    location /sink {{ return 200 ok; }}
                }}
            }}"
        );
        Self::nginx(rig, port, "", &http)
    }

    /// With a worker for each core and one ticket for each handshake, as the enclave has.
    pub fn nginx_stream(rig: &'a Rig, key: &str, backend: u16) -> Self {
        let (key, port) = (rig.machine.path(key), free_port());
        let stream = format!(
            "stream {{
                server {{
                    listen 127.0.0.1:{port} ssl reuseport; proxy_pass 127.0.0.1:{backend};
                    ssl_protocols TLSv1.3; ssl_conf_command NumTickets 1;
                    ssl_certificate {key}.crt; ssl_certificate_key {key}.key;
                }}
            }}"
        );
        let top = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; worker_processes auto;";
        Self::nginx(rig, port, top, &stream)
    }

    fn nginx(rig: &'a Rig, port: u16, top: &str, body: &str) -> Self {
        let pid_file = rig.machine.path(&format!("{port}.pid"));
        let configuration = format!(
            "{top} daemon off; pid {pid_file}; error_log stderr; worker_rlimit_nofile 4096;
            events {{ worker_connections 4096; }} {body}"
        );
        Self::start(rig, port, &["/usr/sbin/nginx", "-c"], &configuration)
    }

    /// One process of threads, which stays, so that all its time can be read.
    pub fn apache(rig: &'a Rig, key: Option<&str>) -> Self {
        let (folder, port) = (rig.machine.path(""), free_port());
        let modules = ["mpm_event", "authz_core", "ssl"]
            .map(|it| format!("LoadModule {it}_module /usr/lib/apache2/modules/mod_{it}.so\n"))
            .concat();
        let tls = key.map_or(String::new(), |key| {
            format!(
                "SSLEngine on\nSSLProtocol TLSv1.3\nSSLOpenSSLConfCmd NumTickets 1\n\
                 SSLCertificateFile {folder}/{key}.crt\nSSLCertificateKeyFile {folder}/{key}.key"
            )
        });
        let configuration = format!(
            "{modules}
            ServerName localhost
            DefaultRuntimeDir {folder}
            PidFile {folder}/{port}.pid
            ErrorLog {folder}/{port}.log
            DocumentRoot {folder}
            Listen 127.0.0.1:{port}
            ServerLimit 1
            StartServers 1
            ThreadsPerChild 32
            MaxRequestWorkers 32
            MaxKeepAliveRequests 0
            {tls}\n"
        );
        Self::start(rig, port, &["/usr/sbin/apache2", "-DFOREGROUND", "-f"], &configuration)
    }

    fn start(rig: &'a Rig, port: u16, line: &[&str], configuration: &str) -> Self {
        // Seeing that it is not root, a server keeps its user, who can read the files.
        let mut command = rig.program("unshare");
        command.args(["--map-user=65534", "--map-group=65534"]).args(line);
        command.arg(rig.machine.file(&format!("{port}.conf"), configuration));
        // Apache ends by signalling its whole group.
        let mut child = command.process_group(0).stdin(Stdio::null()).spawn().unwrap();
        eventually("the server listens", || {
            assert!(child.try_wait().unwrap().is_none(), "{command:?} has ended");
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        Self { port, pid: child.id(), rig, child: Some(child) }
    }

    fn processes(&self) -> impl Iterator<Item = u32> {
        children_of(self.pid).into_iter().chain([self.pid])
    }

    /// In the kernel and out of it, over all threads.
    pub fn cpu_seconds(&self) -> f64 {
        let threads =
            self.processes().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")));
        let nanoseconds = threads.flatten().flatten().filter_map(|thread| {
            let times = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            times.split(' ').next()?.parse::<f64>().ok()
        });
        nanoseconds.sum::<f64>() / 1e9
    }

    pub fn resident_bytes(&self) -> f64 {
        let each =
            self.processes().flat_map(|it| proc_field(&format!("/proc/{it}/status"), "RssAnon"));
        each.sum::<u64>() as f64 * 1024.0
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        match &mut self.child {
            None => drop(self.rig.machine.donjon(&["stop", &format!("tls-{}", self.port)])),
            Some(child) => {
                signal(self.pid, "TERM");
                let _ = child.wait();
            }
        }
    }
}
