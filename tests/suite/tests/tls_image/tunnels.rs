//! A local program dials out, with a client key that stays inside.

use std::io::Write;

use donjon_tests::{Outcome, free_port};

use crate::support::peer::{dial, rest};
use crate::support::{Front, Program, guide};

const ERLANG: &str = r#"
    {ok, Socket} = gen_tcp:connect({127, 0, 0, 1}, PORT, [binary, {active, false}]),
    ok = gen_tcp:send(Socket, "GET / HTTP/1.0\r\n\r\n"),
    Copy = fun Copy() ->
        case gen_tcp:recv(Socket, 0) of
            {ok, Bytes} -> io:put_chars(Bytes), Copy();
            {error, _} -> halt()
        end
    end,
    Copy()."#;

#[test]
fn an_erlang_node_dials_out_to_the_right_server_only() {
    let (front, far) = (Front::new(), free_port());
    front.inside_key("client", "p256", "erlang.node");
    front.outside_key("queue", "queue.example.org");
    let server = format!(
        "openssl s_server -accept 127.0.0.1:{far} -cert queue.leaf -cert_chain issuer.pem \
         -key queue.key -CAfile root.pem -Verify 2 -verify_return_error -www"
    );
    let _server = Program::start(&front, &server.split(' ').collect::<Vec<_>>(), far);
    let tunnel = guide("[[tunnel]]").replace("5672", &front.port.to_string());
    let tunnel = tunnel.replace("192.0.2.7:5671", &format!("127.0.0.1:{far}"));
    let deploy = |text: String| front.donjon(&["deploy", "web", &front.file("out.toml", text)]);
    let is_served = |text: String| {
        deploy(text).ok();
        let mut socket = dial(front.port).unwrap();
        let _ = socket.write_all(b"GET / HTTP/1.0\r\n\r\n");
        rest(socket).0.contains("200 ok")
    };

    deploy(tunnel.clone()).ok();
    let mut erlang = front.program("erl -noshell -eval");
    let page = Outcome::of(erlang.arg(ERLANG.replace("PORT", &front.port.to_string())), b"").ok();
    assert!(page.contains("Subject: CN=erlang.node"), "{page}");

    assert!(!is_served(tunnel.replace("queue.example.org", "other.example.org")));
    assert!(!is_served(tunnel.replace("\"root.pem\"", "\"client.leaf\"")));
    assert!(!is_served(tunnel.split("key =").next().unwrap().into()));
    assert!(is_served(
        tunnel.replace("server_ca = \"root.pem\"", "server_certificate = 'queue.pem'")
    ));
    deploy(tunnel.replacen("127.0.0.1", "0.0.0.0", 1)).fails(1, "listen on 127.0.0.1");
}
