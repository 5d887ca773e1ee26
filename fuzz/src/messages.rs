//! Frames, and every message between client, host, launcher and enclave.

use std::path::{Component, Path};
use std::time::Duration;

use donjon_protocol::audit::Head;
use donjon_protocol::cluster::{ClusterRequest, Credentials, Member, Roster};
use donjon_protocol::control::{Ask, DialBack, Notice, Reply};
use donjon_protocol::coordinator::{CoordinatorAnswer, CoordinatorRequest, CoordinatorTask, Term};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::encoding::{Cbor, Deframer, Stored, decode, encode, frame, read_frame};
use donjon_protocol::evidence::Binding;
use donjon_protocol::fault::Fault;
use donjon_protocol::grant::Grant;
use donjon_protocol::hosting::{Challenge, HostRequest, Order, Response, SignedOrder, Task};
use donjon_protocol::identity::Identity;
use donjon_protocol::keys::{Hash, KeyRequest};
use donjon_protocol::lua::state::{self as lua, Body, Graph, GraphValue, Object, Source};
use donjon_protocol::session::{Answer, Envelope, Hello, Request};
use donjon_protocol::sites::{self, Backend, Configuration, Credential, Site, SiteProof, Timeouts};
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Area, ContentsHasher, Part};

use crate::input::tagged;
use crate::{accepted, samples};

const FRAME_LIMIT: usize = 1 << 10;

pub fn check(input: &[u8]) -> Option<()> {
    let (tag, bytes) = input.split_first()?;
    match tag {
        b'q' => match read::<Envelope<Request>>(bytes)?.body {
            Request::Parts(parts) => check_paths(&parts),
            _ => Some(()),
        },
        b'a' => read::<Envelope<Answer>>(bytes).map(drop),
        b'k' => read::<HostRequest>(bytes).map(drop),
        b's' => read::<SignedOrder>(bytes).map(drop),
        b'o' => read::<Order>(bytes).map(drop),
        b'r' => read::<Response>(bytes).map(drop),
        b'n' => read::<Notice>(bytes).map(drop),
        b'?' => read::<Ask>(bytes).map(drop),
        b'!' => read::<Reply>(bytes).map(drop),
        b'C' => read::<CoordinatorRequest>(bytes).map(drop),
        b'A' => read::<CoordinatorAnswer>(bytes).map(drop),
        b'c' => read::<Roster>(bytes).map(drop),
        b'l' => read::<lua::GlobalsCommand>(bytes).map(drop),
        b't' => read::<sites::SitesCommand>(bytes).map(drop),
        b'p' => read::<SiteProof>(bytes).map(drop),
        b'i' => accepted(Identity::from_stored(bytes))
            .map(|identity| assert_eq!(Identity::from_hex(&identity.to_hex()).unwrap(), identity)),
        b'f' => check_frames(bytes),
        _ => None,
    }
}

/// Whatever is read has one form, which reads back as itself.
fn read<T: Cbor>(bytes: &[u8]) -> Option<T> {
    let message = accepted(decode::<T>(bytes))?;
    let written = encode(&message);
    assert_eq!(encode(&decode::<T>(&written).unwrap()), written);
    Some(message)
}

/// No path in a workload that the enclave takes leads out of its folder.
fn check_paths(parts: &[Part]) -> Option<()> {
    let mut inventory = ContentsHasher::default();
    accepted(parts.iter().try_for_each(|part| inventory.add(part)))?;
    accepted(inventory.finish())?;
    let stays_inside =
        |path: &String| Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
    for part in parts {
        match part {
            Part::File(_, path) => assert!(stays_inside(path), "{path:?}"),
            Part::Alias(path, target) => assert!(stays_inside(path) && stays_inside(target)),
            Part::Data(_) | Part::Variable(..) => {}
        }
    }
    Some(())
}

/// Both readers of frames find the same messages, however the stream is cut.
fn check_frames(input: &[u8]) -> Option<()> {
    let (step, stream) = input.split_first()?;
    let mut rest = stream;
    let whole: Vec<Value> =
        std::iter::from_fn(|| read_frame(&mut rest, FRAME_LIMIT).ok()).collect();
    let (mut deframer, mut in_pieces) = (Deframer::new(FRAME_LIMIT), Vec::<Value>::new());
    for piece in stream.chunks(usize::from(*step) + 1) {
        deframer.push(piece);
        while let (items, Ok(Some(value))) = (deframer.next_items(), deframer.pop()) {
            assert_eq!(items.unwrap(), Some(count_items(&value)));
            in_pieces.push(value);
        }
    }
    assert_eq!(in_pieces, whole);
    whole.first().map(drop)
}

fn count_items(value: &Value) -> usize {
    1 + match value {
        Value::List(items) | Value::Tuple(items) => items.iter().map(count_items).sum(),
        Value::Map(pairs) => pairs.iter().map(|(k, v)| count_items(k) + count_items(v)).sum(),
        _ => 0,
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (name, attestation) = (samples::name(), samples::attestation(&Binding([0; 32])));
    let (owner, nonce) = (samples::OWNER.public_key(), Nonce::default());
    let challenge = Challenge { host: owner, nonce };
    let order = Order { challenge: challenge.clone(), task: Task::Stop(name.clone()) };
    let write = Ask::Write { file: "root".into(), offset: 9, bytes: vec![1].into(), sync: true };
    let frames: Vec<u8> = samples::values().iter().flat_map(frame).collect();
    let task = CoordinatorTask::Attest(attestation.clone().into());
    let mut seeds = vec![
        tagged(b'C', encode(&CoordinatorRequest { owner, name: name.clone(), task })),
        tagged(b'A', encode(&CoordinatorAnswer::Term(Term { series: nonce, number: 1 }))),
        tagged(b'k', encode(&HostRequest::Connect { owner: Some(owner), name })),
        tagged(b's', encode(&SignedOrder { user: owner, order: samples::OWNER.sign(&order) })),
        tagged(b'o', encode(&order)),
        tagged(b'r', encode(&Response::Challenge(challenge))),
        tagged(b'n', encode(&Notice::Dialled(Some(DialBack { port: 80, ticket: nonce }), 1))),
        tagged(b'?', encode(&write)),
        tagged(b'?', encode(&Ask::Connect("127.0.0.1:80".parse().unwrap()))),
        tagged(b'?', encode(&Ask::Bind("[::1]:443".parse().unwrap()))),
        tagged(b'!', encode(&Reply::Evidence(attestation.evidence.clone()))),
        tagged(b'c', encode(&roster())),
        tagged(b'l', encode(&lua::GlobalsCommand::Import(graph()))),
        tagged(b't', encode(&sites::SitesCommand::Check(configuration()))),
        tagged(b'p', encode(&SiteProof { attestation: attestation.clone(), keys: Vec::new() })),
        tagged(b'i', samples::identity().to_stored()),
        tagged(b'f', tagged(6, frames)),
    ];
    let roster = Some(samples::OWNER.sign(&roster()));
    let answers = [
        Answer::Hello(
            Hello {
                attestation,
                endorsement: None,
                roster,
                direct: None,
                ledger: None,
                key_usage: None,
                operations: None,
            }
            .into(),
        ),
        Answer::Fault(Fault::limit("too much")),
        Answer::Returned(Value::List(samples::values()), Some(samples::receipt())),
        Answer::AuditBatch(samples::batch(Head::default())),
    ];
    seeds.extend(answers.map(|body| tagged(b'a', encode(&Envelope { id: 1, body }))));
    seeds.extend(requests().map(|body| tagged(b'q', encode(&Envelope { id: 1, body }))));
    seeds
}

fn requests() -> [Request; 6] {
    let permits = vec!["sign:web*".parse().unwrap()];
    let (key, scheme, input) = ("web".into(), Hash::Sha256.pss(), vec![0; 32].into());
    [
        Request::Call { function: "f".into(), arguments: Value::List(vec![]), receipt: true },
        Request::Run { size: 9, arguments: vec!["a".into()], receipt: false, fetch: Vec::new() },
        Request::Grant(Grant { caller: samples::name(), key: Default::default(), permits }),
        Request::Key(KeyRequest::Sign { key, scheme, input }),
        Request::Cluster(ClusterRequest::Roster(samples::OWNER.sign(&roster()))),
        Request::Parts(vec![
            Part::File(Area::Release, "lib/shop.app".into()),
            Part::Data(vec![1, 2].into()),
            Part::File(Area::Given, "list".into()),
            Part::Alias("a/b".into(), "lib".into()),
            Part::Variable("NAME".into(), "value".into()),
        ]),
    ]
}

fn roster() -> Roster {
    let member = Member {
        name: samples::name(),
        credentials: Credentials { key: Default::default(), node: Some("shop@one".into()) },
        addresses: vec!["one:7000".into()],
        simulated_host: None,
        serial: 1,
    };
    Roster { cluster: Nonce::default(), serial: 1, members: vec![member] }
}

fn graph() -> Graph {
    let body = Body::Written { source: 0, lines: (1, 1), likeness: Vec::new().into() };
    Graph {
        globals: vec![(GraphValue::String(b"t".to_vec().into()), GraphValue::Object(0))],
        objects: vec![
            Object::Table(vec![(GraphValue::Integer(1), GraphValue::Float(0.5))], GraphValue::Nil),
            Object::Function(body, vec![0]),
        ],
        cells: vec![GraphValue::Bool(true)],
        sources: vec![Source { name: "a.lua".into(), text: b"return 1".to_vec().into() }],
        left_behind: Vec::new(),
    }
}

fn configuration() -> Configuration {
    let (address, time) = ("127.0.0.1:443".parse().unwrap(), Duration::from_secs(5));
    let credential = Credential { key: "web".into(), chain: Vec::new(), source: "a.pem".into() };
    let site = Site {
        names: vec!["*.example.org".into()],
        credentials: vec![credential],
        alpn: vec!["h2".into()],
        clients: None,
        backend: Backend::Tcp(address),
        backend_certificate: None,
        proxy_protocol: true,
    };
    Configuration {
        listen: vec![address],
        sites: vec![site],
        tunnels: Vec::new(),
        strict_names: true,
        timeouts: Timeouts { handshake: time, connect: time, idle: time, drain: time },
        max_connections: Some(9),
        ticket_rotation: time,
    }
}
