//! Checks the rules against rollback and forks in every state of a small world.
//!
//! The coordinator is the product's own `Standing`. The enclave's steps are those of
//! `trusted/store/src/coordination.rs`. A request that was sent stays in the network for good, so it
//! can be lost, delayed or replayed. A crash of the coordinator is a lost request or a lost answer,
//! since it keeps nothing that it has not stored.

use std::collections::BTreeSet;

use donjon_coordinator::standing::{RecordVerdict, Standing};
use donjon_protocol::coordinator::{Position, Term};
use donjon_protocol::crypto::{Nonce, PublicKey};
use donjon_protocol::state::Mark;
use stateright::{Checker, Model, Property};

const SERIES: Nonce = Nonce([1; 16]);

/// A set of changes, a bit for each.
type Changes = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Place {
    term: u8,
    boot: u8,
    version: u8,
    records: u8,
}

impl Place {
    fn position(self) -> Position {
        let (boot, version) = (Nonce([self.boot; 16]), self.version.into());
        let records = [(String::new(), self.records.into())].into();
        let term = Term { series: SERIES, number: self.term.into() };
        Position { term, mark: Mark { store: SERIES, boot, version, records, salt: None } }
    }
}

/// A sealed folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Image {
    place: Place,
    changes: Changes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Disk {
    cached: Image,
    durable: Image,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    /// Has asked for a term.
    Claiming,
    Idle,
    /// Has written this image, and has yet to sync it.
    Written(Image),
    /// Waits for the coordinator to confirm this image.
    Waiting(Image),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Boot {
    id: u8,
    /// Without the change that is under way.
    image: Image,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Request {
    Claim { boot: u8, found: Image, is_by_owner: bool },
    Record { boot: u8, image: Image },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Answer {
    Term(u8),
    Recorded(Image),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    standing: Standing,
    disks: [Disk; 2],
    boots: [Option<Boot>; 2],
    requests: BTreeSet<Request>,
    /// Each with the boot that it is for.
    answers: BTreeSet<(u8, Answer)>,
    /// What the coordinator has confirmed. An enclave may acknowledge it at any later time.
    confirmed: Changes,
    acknowledged: Changes,
    booted: u8,
    changed: u8,
    has_restored: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Event {
    /// It ends any boot that runs on that disk.
    Boot(usize),
    /// As `Boot`, with the owner's `unlock --restore`.
    Restore(usize),
    PowerCut(usize),
    /// The host puts the other disk's contents on this one.
    Copy(usize),
    Write(usize),
    Sync(usize),
    LyingSync(usize),
    /// The enclave stops waiting, and takes the change back.
    GiveUp(usize),
    Serve(Request),
    Hear(usize, Answer),
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// The coordinator records for any boot that has ever had a term.
    NoFencing,
    /// The enclave asks the coordinator before its disk has synced.
    CoordinatorFirst,
}

#[derive(Clone, Copy)]
struct Protocol {
    /// An honest host has one disk, which keeps what it has synced.
    is_honest: bool,
    may_restore: bool,
    flaw: Flaw,
    boots: u8,
    changes: u8,
    terms: u64,
}

fn key(boot: u8) -> PublicKey {
    PublicKey([boot; 32])
}

impl World {
    fn end_boot(&mut self, disk: usize) {
        let ended = self.boots[disk].take().map(|it| it.id);
        self.answers.retain(|(boot, _)| Some(*boot) != ended);
    }

    fn boot(&mut self, disk: usize, is_by_owner: bool) {
        self.end_boot(disk);
        self.booted += 1;
        let (id, image) = (self.booted, self.disks[disk].cached);
        self.boots[disk] = Some(Boot { id, image, step: Step::Claiming });
        self.requests.insert(Request::Claim { boot: id, found: image, is_by_owner });
        if is_by_owner {
            self.standing.enrol(key(id), true);
            // The owner gives up what this state lacks, and nothing else.
            (self.confirmed, self.has_restored) = (self.confirmed & image.changes, true);
        }
    }

    fn answer(&mut self, boot: u8, answer: Answer) {
        if self.boots.iter().flatten().any(|it| it.id == boot) {
            self.answers.insert((boot, answer));
        }
    }

    fn serve(&mut self, request: Request, flaw: Flaw) {
        match request {
            Request::Claim { boot, found, is_by_owner } => {
                let found = found.place.position();
                if let Ok(term) = self.standing.claim(key(boot), Some(&found), is_by_owner, SERIES)
                {
                    self.answer(boot, Answer::Term(term.number as u8));
                }
            }
            Request::Record { boot, image } => {
                let position = image.place.position();
                if flaw == Flaw::NoFencing {
                    (self.standing.holder, self.standing.term) =
                        (Some(key(boot)), Some(position.term));
                }
                let verdict = self.standing.record(key(boot), &position);
                assert!(verdict != RecordVerdict::Ahead || flaw == Flaw::NoFencing);
                if verdict == RecordVerdict::Recorded {
                    // A change that was taken back is confirmed to nobody who waits for it.
                    let waits = |it: &Boot| it.id == boot && it.step == Step::Waiting(image);
                    if self.boots.iter().flatten().any(waits) {
                        self.confirmed |= image.changes;
                        self.answer(boot, Answer::Recorded(image));
                    }
                }
            }
        }
    }

    /// Whether a boot from this image would get a term.
    fn would_run(&self, image: Image) -> bool {
        let found = image.place.position();
        self.standing.clone().claim(key(u8::MAX), Some(&found), false, SERIES).is_ok()
    }

    /// What the enclave has promised, or may yet promise when an answer reaches it.
    fn promised(&self) -> Changes {
        let on_their_way = self.answers.iter().map(|(_, answer)| match answer {
            Answer::Recorded(image) => image.changes,
            Answer::Term(_) => 0,
        });
        on_their_way.fold(self.acknowledged, |all, it| all | it) & self.confirmed
    }
}

impl Protocol {
    fn apply(&self, world: &mut World, event: Event) {
        let write = |world: &mut World, disk: usize, image: Image| {
            let boot = world.boots[disk].as_mut().unwrap();
            (world.disks[disk].cached, boot.step) = (image, Step::Written(image));
            if self.flaw == Flaw::CoordinatorFirst {
                world.requests.insert(Request::Record { boot: boot.id, image });
            }
        };
        match event {
            Event::Boot(disk) => world.boot(disk, false),
            Event::Restore(disk) => world.boot(disk, true),
            Event::PowerCut(disk) => {
                world.end_boot(disk);
                world.disks[disk].cached = world.disks[disk].durable;
            }
            Event::Copy(disk) => {
                world.end_boot(disk);
                world.disks[disk] = world.disks[1 - disk];
            }
            Event::Write(disk) => {
                let Image { place, changes } = world.boots[disk].unwrap().image;
                let place = Place { records: place.records + 1, ..place };
                write(world, disk, Image { place, changes: changes | 1 << world.changed });
                world.changed += 1;
            }
            Event::Sync(disk) | Event::LyingSync(disk) => {
                let boot = world.boots[disk].as_mut().unwrap();
                let Step::Written(image) = boot.step else { unreachable!() };
                if event == Event::Sync(disk) {
                    world.disks[disk].durable = image;
                }
                boot.step = Step::Waiting(image);
                world.requests.insert(Request::Record { boot: boot.id, image });
            }
            Event::GiveUp(disk) => {
                let Boot { id, image: Image { place, changes }, step } = world.boots[disk].unwrap();
                let Step::Waiting(given_up) = step else { unreachable!() };
                // Its answer comes on a connection that has been closed.
                if world.answers.remove(&(id, Answer::Recorded(given_up))) {
                    world.confirmed &= changes | world.acknowledged | !given_up.changes;
                }
                let place = Place { version: place.version + 1, ..place };
                write(world, disk, Image { place, changes });
            }
            Event::Serve(request) => world.serve(request, self.flaw),
            Event::Hear(disk, answer) => {
                let boot = world.boots[disk].as_mut().unwrap();
                let id = boot.id;
                world.answers.retain(|(to, _)| *to != id);
                match answer {
                    Answer::Term(term) => {
                        boot.image.place = Place { term, boot: id, version: 0, records: 0 };
                        let image = boot.image;
                        write(world, disk, image);
                    }
                    Answer::Recorded(image) => {
                        (boot.image, boot.step) = (image, Step::Idle);
                        world.acknowledged |= image.changes;
                    }
                }
            }
        }
    }

    /// Whether a new boot gets a change acknowledged, once nothing more goes wrong.
    fn recovers(&self, world: &World, is_after_power_cut: bool) -> bool {
        let mut world = World { requests: BTreeSet::new(), ..world.clone() };
        if is_after_power_cut {
            self.apply(&mut world, Event::PowerCut(0));
        }
        self.apply(&mut world, Event::Boot(0));
        for event in [Some(Event::Sync(0)), Some(Event::Write(0)), None] {
            let request = world.requests.pop_last().unwrap();
            self.apply(&mut world, Event::Serve(request));
            let Some((_, answer)) = world.answers.pop_first() else { return false };
            self.apply(&mut world, Event::Hear(0, answer));
            if let Some(event) = event {
                let is_write = event == Event::Write(0);
                self.apply(&mut world, event);
                is_write.then(|| self.apply(&mut world, Event::Sync(0)));
            }
        }
        world.acknowledged & 1 << (world.changed - 1) != 0
    }
}

const NOTHING_IS_LOST: &str = "no state that may run lacks an acknowledged change";
const RECOVERS: &str = "an honest host recovers";

impl Model for Protocol {
    type State = World;
    type Action = Event;

    fn init_states(&self) -> Vec<World> {
        let image = Image { place: Place { term: 1, boot: 0, version: 0, records: 0 }, changes: 0 };
        let mut standing = Standing::default();
        standing.adopt(key(0), &image.place.position());
        vec![World {
            standing,
            disks: [Disk { cached: image, durable: image }; 2],
            boots: [Some(Boot { id: 0, image, step: Step::Idle }), None],
            requests: BTreeSet::new(),
            answers: BTreeSet::new(),
            confirmed: 0,
            acknowledged: 0,
            booted: 0,
            changed: 0,
            has_restored: false,
        }]
    }

    fn actions(&self, world: &World, events: &mut Vec<Event>) {
        for disk in 0..if self.is_honest { 1 } else { 2 } {
            let (may_boot, boot) = (world.booted < self.boots, world.boots[disk]);
            events.extend(may_boot.then_some(Event::Boot(disk)));
            events.extend(
                (may_boot && self.may_restore && !world.has_restored)
                    .then_some(Event::Restore(disk)),
            );
            events.push(Event::PowerCut(disk));
            events.extend((!self.is_honest).then_some(Event::Copy(disk)));
            let Some(boot) = boot else { continue };
            match boot.step {
                Step::Claiming => {}
                Step::Idle => {
                    events.extend((world.changed < self.changes).then_some(Event::Write(disk)))
                }
                Step::Written(_) if self.is_honest => events.push(Event::Sync(disk)),
                Step::Written(_) => events.extend([Event::Sync(disk), Event::LyingSync(disk)]),
                Step::Waiting(image) => events
                    .extend((image.changes != boot.image.changes).then_some(Event::GiveUp(disk))),
            }
            let answers = world.answers.iter().filter(|(to, _)| *to == boot.id);
            let awaited = answers
                .filter(|(_, it)| matches!(it, Answer::Term(_)) == (boot.step == Step::Claiming));
            events.extend(awaited.map(|(_, answer)| Event::Hear(disk, *answer)));
        }
        events.extend(world.requests.iter().copied().map(Event::Serve));
    }

    fn next_state(&self, world: &World, event: Event) -> Option<World> {
        let mut next = world.clone();
        self.apply(&mut next, event);
        Some(next)
    }

    /// A claim that is replayed takes another term each time.
    fn within_boundary(&self, world: &World) -> bool {
        world.standing.term.is_some_and(|it| it.number <= self.terms)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::<Self>::always(NOTHING_IS_LOST, |_, world| {
                let on_disks = world.disks.iter().flat_map(|it| [it.cached, it.durable]);
                let holders = world
                    .boots
                    .iter()
                    .flatten()
                    .filter(|it| world.standing.holder == Some(key(it.id)));
                let running = holders.map(|boot| match boot.step {
                    Step::Waiting(image) => image,
                    _ => boot.image,
                });
                let mut lacking = on_disks.filter(|it| world.promised() & !it.changes != 0);
                !lacking.any(|it| world.would_run(it)) && { running }
                    .all(|it| world.promised() & !it.changes == 0)
            }),
            Property::<Self>::sometimes(
                "each change is acknowledged, and a boot comes between",
                |model, world| {
                    let is_second = |it: &Boot| {
                        it.id > 0
                            && it.image.changes == world.acknowledged
                            && it.image.place.records > 0
                    };
                    world.acknowledged.count_ones() == u32::from(model.changes)
                        && world.boots.iter().flatten().any(is_second)
                },
            ),
        ];
        properties.push(match self.is_honest {
            true => Property::always(RECOVERS, |model: &Self, world| {
                model.recovers(world, false) && model.recovers(world, true)
            }),
            false => Property::sometimes(
                "two copies wait for the coordinator at once",
                |_, world: &World| {
                    world
                        .boots
                        .iter()
                        .all(|it| it.is_some_and(|it| matches!(it.step, Step::Waiting(_))))
                },
            ),
        });
        properties
    }
}

const HOSTILE: Protocol = Protocol {
    is_honest: false,
    may_restore: false,
    flaw: Flaw::None,
    boots: 2,
    changes: 2,
    terms: 4,
};
const HONEST: Protocol = Protocol { is_honest: true, boots: 3, terms: 5, ..HOSTILE };

fn check_whole(protocol: Protocol) {
    let checker = protocol.checker().spawn_dfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

/// Stops at the first state that breaks the property.
fn breaks(protocol: Protocol, property: &'static str) -> bool {
    let until_broken = stateright::HasDiscoveries::AnyOf([property].into());
    protocol.checker().finish_when(until_broken).spawn_bfs().join().discovery(property).is_some()
}

#[test]
fn no_host_loses_or_undoes_an_acknowledged_change() {
    check_whole(HOSTILE);
}

#[test]
fn a_restore_gives_up_only_what_came_before_it() {
    check_whole(Protocol { may_restore: true, changes: 1, ..HOSTILE });
}

#[test]
fn an_honest_host_recovers_from_every_crash() {
    check_whole(HONEST);
}

#[test]
fn the_check_fails_without_fencing() {
    assert!(breaks(Protocol { flaw: Flaw::NoFencing, ..HOSTILE }, NOTHING_IS_LOST));
}

#[test]
fn the_check_fails_if_the_coordinator_comes_before_the_disk() {
    assert!(breaks(Protocol { flaw: Flaw::CoordinatorFirst, ..HONEST }, RECOVERS));
}
