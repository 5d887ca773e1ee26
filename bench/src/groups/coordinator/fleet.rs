//! Many simulated enclaves on one coordinator.

use std::io::Read;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use donjon_protocol::coordinator::{
    BANNER, CoordinatorAnswer as Answer, CoordinatorRequest, CoordinatorTask as Task, Enrolment,
    MAX_COORDINATOR_MESSAGE, Position,
};
use donjon_protocol::crypto::{Nonce, PublicKey, Secret};
use donjon_protocol::evidence::{
    Attestation, Evidence, EvidenceKind, SimulatedReport, report_data,
};
use donjon_protocol::identity::Identity;
use donjon_protocol::state::{Mark, Protection, StoreKey};
use donjon_protocol::tls::MessageStream;
use donjon_tests::{CoordinatorHost, allow_many_descriptors};

use crate::figure::{Target, Unit};
use crate::process::memory;
use crate::rig::Rig;
use crate::samples::seconds;

struct Fleet {
    address: String,
    coordinator: PublicKey,
    owner: Secret,
    host: Secret,
    salt: Nonce,
}

struct Member {
    identity: Identity,
    boot: Secret,
    stream: Option<MessageStream<TcpStream>>,
    position: Option<Position>,
}

impl Member {
    fn ask(&mut self, task: Task) -> Answer {
        let request = CoordinatorRequest {
            owner: self.identity.owner,
            name: self.identity.name.clone().unwrap(),
            task,
        };
        match self.stream.as_mut().unwrap().exchange(&request).unwrap() {
            answer @ (Answer::Fault(_) | Answer::Fenced | Answer::WantsEvidence) => {
                panic!("{answer:?}")
            }
            answer => answer,
        }
    }

    fn record(&mut self) {
        let position = self.position.as_mut().unwrap();
        position.mark.version += 1;
        let task = Task::Record(position.clone());
        self.ask(task);
    }
}

impl Fleet {
    fn connect(&self, key: &Secret) -> Option<MessageStream<TcpStream>> {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_nodelay(true).and_then(|()| socket.read_exact(&mut [0; BANNER.len()])).unwrap();
        Some(
            MessageStream::connect(socket, key, self.coordinator, MAX_COORDINATOR_MESSAGE).unwrap(),
        )
    }

    fn enrol(&self, identity: Identity) -> Member {
        let enrolment = Enrolment {
            measurement: identity.digest().0.to_vec().into(),
            identity: identity.clone(),
            evidence: EvidenceKind::Simulated,
            mrtd: None,
            policy: None,
            simulated_host: Some(self.host.public_key()),
            protection: Protection::Simulated,
            key: Some(StoreKey { salt: self.salt, key: Secret::random() }),
        };
        let (boot, stream) = (Secret::random(), self.connect(&self.owner));
        let task =
            Task::Enrol { enrolment: enrolment.into(), boot: boot.public_key(), is_restore: false };
        let mut member = Member { identity, boot, stream, position: None };
        member.ask(task);
        self.boot(&mut member);
        member
    }

    fn boot(&self, member: &mut Member) {
        member.stream = self.connect(&member.boot);
        let (identity, key) = (member.identity.clone(), member.boot.public_key());
        let binding = member.stream.as_ref().unwrap().binding.for_coordinator();
        let report = SimulatedReport {
            measurement: identity.digest(),
            report_data: report_data(&binding, &key, &identity, None),
        };
        let evidence =
            Evidence::Simulated { host: self.host.public_key(), report: self.host.sign(&report) };
        member
            .ask(Task::Attest(Attestation { evidence, identity, key, lowest_cpusvn: None }.into()));
        member.ask(Task::Key(self.salt));
        let found = member.position.take();
        let Answer::Term(term) = member.ask(Task::Claim { is_by_owner: found.is_none(), found })
        else {
            panic!("no term")
        };
        let records = ["audit", "log-1", "volume", "workload-1"].map(|it| (it.into(), 1)).into();
        let mark = Mark {
            store: Nonce::default(),
            boot: Nonce::random(),
            version: 0,
            records,
            salt: None,
        };
        member.position = Some(Position { term, mark });
        member.record();
    }
}

fn all_at_once<T: Send>(members: &mut [Member], work: impl Fn(&mut Member) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(members.iter_mut().map(|member| scope.spawn(|| work(member))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub fn measure(rig: &Rig) {
    allow_many_descriptors();
    let (coordinator, count) = (CoordinatorHost::of(&[&rig.machine]), rig.amount(1000));
    rig.launch(
        "pack",
        &["keys", "--name", "pattern", "--out", "bundle", "--coordinator", &coordinator.name()],
    );
    let pattern = rig.machine.enclave_named("pattern").record.packed.clone().unwrap().identity;
    let (address, owner) = (coordinator.address.clone(), rig.machine.owner_key());
    let fleet = Fleet {
        address,
        coordinator: coordinator.key().parse().unwrap(),
        owner,
        host: Secret::random(),
        salt: Protection::Simulated.random_salt(),
    };
    let identities = (0..count)
        .map(|it| Identity { name: format!("enclave-{it}").parse().ok(), ..pattern.clone() });
    let mut members = Vec::from_iter(identities.map(|identity| fleet.enrol(identity)));

    rig.table(&format!("{count} simulated enclaves on one coordinator"));
    members.iter_mut().for_each(|it| (it.boot, it.stream) = (Secret::random(), None));
    let time = seconds(|| drop(all_at_once(&mut members, |member| fleet.boot(member))));
    rig.record_alone("unlocking all at once", time, Unit::Seconds, Target::None);

    let start = Instant::now();
    let end = start + Duration::from_secs(rig.rounds(10) as u64);
    let counts = all_at_once(&mut members, |member| {
        std::iter::from_fn(|| (Instant::now() < end).then(|| member.record())).count()
    });
    let rate = counts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64();
    rig.record_alone("changes a second, while all write", rate, Unit::Count, Target::None);
    rig.record_alone(
        "its peak memory",
        memory(coordinator.pid(), "VmHWM").unwrap(),
        Unit::Bytes,
        Target::None,
    );
}
