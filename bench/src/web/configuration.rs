//! The configurations of nginx and Apache.

/// Where a server's key is.
#[derive(Clone, Copy, PartialEq)]
pub enum KeySource {
    Store,
    File,
}

pub struct Site {
    /// Has the pages, keys and certificates.
    pub folder: String,
    pub port: u16,
}

impl Site {
    pub fn nginx_web(&self, tls: Option<(&str, KeySource)>) -> String {
        let Self { folder, port } = self;
        let (top, server) = match tls {
            None => ("", "backlog=4096; output_buffers 1 256k;".into()),
            Some((key, KeySource::File)) => {
                ("worker_processes auto;", self.nginx_tls(key, KeySource::File))
            }
            Some((key, KeySource::Store)) => (
                "worker_processes auto; ssl_engine pkcs11; env DONJON_HOME;",
                self.nginx_tls(key, KeySource::Store),
            ),
        };
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|it| format!("{it}_temp_path {folder};")).concat();
        let http = format!(
            "http {{
                {temporary} access_log off; keepalive_requests 1000000; client_max_body_size 0;
                server {{
                    listen 127.0.0.1:{port} {server}
                    root {folder}; location /sink {{ return 200 ok; }}
                }}
            }}"
        );
        self.nginx(top, &http)
    }

    /// With a worker for each core and one ticket for each handshake, as a tls enclave has.
    pub fn nginx_stream(&self, key: &str, backend: u16) -> String {
        let (port, tls) = (self.port, self.nginx_tls(key, KeySource::File));
        let stream = format!(
            "stream {{
                server {{
                    listen 127.0.0.1:{port} {tls}
                    ssl_conf_command NumTickets 1; proxy_pass 127.0.0.1:{backend};
                }}
            }}"
        );
        let top = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; worker_processes auto;";
        self.nginx(top, &stream)
    }

    /// From the end of the `listen` line.
    fn nginx_tls(&self, key: &str, source: KeySource) -> String {
        let engine = if source == KeySource::Store { "engine:pkcs11:" } else { "" };
        format!(
            r#"ssl reuseport; ssl_protocols TLSv1.3;
            ssl_certificate {}/{key}.crt; ssl_certificate_key "{engine}{}";"#,
            self.folder,
            self.source(key, source)
        )
    }

    fn nginx(&self, top: &str, body: &str) -> String {
        let Self { folder, port } = self;
        format!(
            "{top} daemon off; pid {folder}/{port}.pid; error_log stderr; worker_rlimit_nofile 4096;
            events {{ worker_connections 4096; }} {body}"
        )
    }

    pub fn apache(&self, tls: Option<(&str, KeySource)>, more: &str) -> String {
        let Self { folder, port } = self;
        let modules = ["mpm_event", "authz_core", "ssl"]
            .map(|it| format!("LoadModule {it}_module /usr/lib/apache2/modules/mod_{it}.so\n"))
            .concat();
        let tls = tls.map_or(String::new(), |(key, source)| {
            format!(
                r#"SSLEngine on
                SSLProtocol TLSv1.3
                SSLCertificateFile {folder}/{key}.crt
                SSLCertificateKeyFile "{}""#,
                self.source(key, source)
            )
        });
        format!(
            "{modules}
            ServerName localhost
            DefaultRuntimeDir {folder}
            PidFile {folder}/{port}.pid
            ErrorLog {folder}/{port}.log
            DocumentRoot {folder}
            Listen 127.0.0.1:{port}
            MaxKeepAliveRequests 0
            {tls}
            {more}\n"
        )
    }

    fn source(&self, key: &str, source: KeySource) -> String {
        match source {
            KeySource::Store => format!("pkcs11:token=keys;object={key}"),
            KeySource::File => format!("{}/{key}.key", self.folder),
        }
    }
}
