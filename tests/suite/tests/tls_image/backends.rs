//! What a back end is told, and how it is known.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use rustls::{ServerConnection, StreamOwned};

use donjon_tests::{Platform, platform};

use crate::support::backend::{self, Backend};
use crate::support::{Front, site};

fn fields(mut bytes: &[u8]) -> BTreeMap<u8, &[u8]> {
    let mut fields = BTreeMap::new();
    while let [kind, high, low, rest @ ..] = bytes {
        let value;
        (value, bytes) = rest.split_at(u16::from_be_bytes([*high, *low]).into());
        fields.insert(*kind, value);
    }
    assert!(bytes.is_empty());
    fields
}

/// What follows the header's first 16 bytes.
fn proxy_header(mut socket: impl Read) -> std::io::Result<Vec<u8>> {
    let mut start = [0; 16];
    socket.read_exact(&mut start)?;
    assert_eq!(&start[..14], b"\r\n\r\n\0\r\nQUIT\n\x21\x11");
    let mut rest = vec![0; u16::from_be_bytes([start[14], start[15]]).into()];
    socket.read_exact(&mut rest).map(|()| rest)
}

#[test]
fn the_proxy_header_tells_who_called_and_how() {
    let backend = Backend::new();
    let lines =
        "proxy_protocol = true\nalpn = 'http/1.1'\nclient_ca = 'root.pem'\nclient_optional = true";
    let front = Front::serving(backend.port, lines);
    front.outside_key("alice", "alice");
    let header_for = |options: &str| {
        std::thread::scope(|scope| {
            let options = format!("--interface 127.0.0.9 -w %{{local_port}} {options}");
            let front = &front;
            let curl = scope.spawn(move || front.curl("example.org", &options).ok());
            let socket = backend.accept();
            let header = proxy_header(&socket).unwrap();
            backend::answer(&socket, "").unwrap();
            let ports = [curl.join().unwrap().parse().unwrap(), front.port].map(u16::to_be_bytes);
            let addresses = match platform() {
                // QEMU's addresses for the host and the guest.
                Platform::Vm => [100, 127, 254, 2, 100, 127, 254, 15],
                _ => [127, 0, 0, 9, 127, 0, 0, 1],
            };
            assert_eq!(header[..12], [&addresses, ports.as_flattened()].concat());
            header[12..].to_vec()
        })
    };

    let header =
        header_for("--cert alice.pem --key alice.key --tls13-ciphers TLS_AES_128_GCM_SHA256");
    let outer = fields(&header);
    assert_eq!((outer[&0x01], outer[&0x02]), (&b"http/1.1"[..], &b"example.org"[..]));
    assert_eq!(outer[&0x20][..5], [0b111, 0, 0, 0, 0]);
    let inner = [(0x21, "TLSv1.3"), (0x22, "alice"), (0x23, "TLS_AES_128_GCM_SHA256")];
    assert_eq!(fields(&outer[&0x20][5..]), inner.map(|(kind, it)| (kind, it.as_bytes())).into());

    let header = header_for("--tls-max 1.2");
    let session = fields(&header)[&0x20];
    assert_eq!(session[..5], [0b001, 0, 0, 0, 1]);
    assert_eq!(
        (fields(&session[5..])[&0x21], fields(&session[5..]).get(&0x22)),
        (&b"TLSv1.2"[..], None)
    );
}

#[test]
fn a_pinned_back_end_is_spoken_to_in_tls_and_no_other_is() {
    let front = Front::new();
    ["pinned", "impostor"].iter().for_each(|stem| front.outside_key(stem, "backend"));
    let [pinned, impostor] = ["pinned", "impostor"].map(|stem| {
        let settings = front.server_settings(stem, b"http/1.1");
        Backend::new().serve(move |socket| {
            proxy_header(&socket)?;
            let mut tls =
                StreamOwned::new(ServerConnection::new(settings.clone()).unwrap(), socket);
            tls.conn.complete_io(&mut tls.sock)?;
            let protocol = String::from_utf8_lossy(tls.conn.alpn_protocol().unwrap()).into_owned();
            backend::answer(&mut tls, &protocol)?;
            tls.conn.send_close_notify();
            tls.flush()
        })
    });
    let lines = "backend_certificate = 'pinned.pem'\nproxy_protocol = true\nalpn = 'http/1.1'";
    front.deploy(&site(pinned, lines)).ok();
    assert_eq!(front.curl("example.org", "").ok(), "http/1.1");

    // It has the same name, from the same authority.
    front.deploy(&site(impostor, lines)).ok();
    let refused = front.curl("example.org", "");
    assert!(refused.status != 0 && refused.stdout.is_empty(), "{refused:?}");
    front.await_log("not the one that is pinned");
}
