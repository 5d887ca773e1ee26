//! Measures every process that lives throughout a run, and reports on them.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::{ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

use donjon_tests::is_alive;

use crate::Result;
use crate::growth::{History, MEASURES, QUARTERS, folder_size, sealed_ceiling, usage};
use crate::heap::HeapProfile;
use crate::run::Pace;
use crate::server::Server;
use crate::subject::{KillMode, NAME, Subject, kill};

const SAMPLES_EACH_QUARTER: u32 = 100;
const BETWEEN_REPORTS: Duration = Duration::from_secs(300);
/// The time after a run's end for the last comparisons. A thread that takes longer is stuck.
const GRACE: Duration = Duration::from_secs(180);

struct Watched {
    name: String,
    pid: u32,
    history: History,
    /// The smallest of the second quarter and of the last, when the fewest requests were under way.
    heaps: [Option<HeapProfile>; 2],
}

/// The sizes of a sealed folder, in KB.
struct Sealed {
    first: u64,
    most: u64,
    last: u64,
}

type Actor<'scope> = (String, ScopedJoinHandle<'scope, Result>);

pub struct Watch<'a> {
    server: &'a Server,
    subjects: &'a [Subject<'a>],
    processes: Vec<Watched>,
    sealed: Vec<Sealed>,
}

impl<'a> Watch<'a> {
    pub fn over(subjects: &'a [Subject], server: &'a Server) -> Self {
        let mut processes = vec![
            ("all clients".into(), std::process::id()),
            ("the server".into(), server.daemon.pid()),
        ];
        for subject in subjects.iter().filter(|it| it.kill_mode != KillMode::WithLauncher) {
            let [enclave, launcher] = subject.pids();
            if subject.kill_mode == KillMode::Never {
                let workload = subject.machine.workload_pid(NAME);
                if workload != enclave {
                    processes.push((format!("{subject}, core"), enclave));
                }
                processes.push((format!("{subject}, workload"), workload));
            }
            processes.push((format!("{subject}, launcher"), launcher));
        }
        let watched = |(name, pid)| Watched {
            name,
            pid,
            history: History::for_samples(SAMPLES_EACH_QUARTER as usize),
            heaps: Default::default(),
        };
        let sizes = subjects.iter().map(|it| folder_size(&it.folder().join("sealed")));
        let sealed = sizes.map(|size| Sealed { first: size, most: size, last: size }).collect();
        Self { server, subjects, processes: processes.into_iter().map(watched).collect(), sealed }
    }

    /// Measures until all the actors have ended. Gives their faults.
    pub fn follow(&mut self, pace: &Pace, mut actors: Vec<Actor>) -> Vec<String> {
        let (mut faults, mut reported) = (Vec::new(), Instant::now());
        let quarter = pace.length / QUARTERS as u32;
        while !actors.is_empty() {
            sleep(quarter / SAMPLES_EACH_QUARTER);
            let elapsed = pace.start.elapsed();
            if elapsed < pace.length {
                self.sample(
                    (elapsed.as_millis() * QUARTERS as u128 / pace.length.as_millis()) as usize,
                );
            }
            for (name, thread) in actors.extract_if(.., |(_, thread)| thread.is_finished()) {
                if let Err(error) = thread.join().unwrap_or(Err("it panicked".into())) {
                    println!("FAULT after {}s: {name}: {error}", elapsed.as_secs());
                    faults.push(format!("{name}: {error}"));
                }
            }
            for (name, _) in actors.iter().filter(|_| elapsed > pace.length + GRACE) {
                println!("FAULT: {name} is stuck");
                faults.push(format!("{name} was stuck"));
                let subject = self.subjects.iter().find(|it| name.starts_with(&it.to_string()));
                kill(subject.map_or(self.server.daemon.pid(), |it| it.pids()[1]));
            }
            if reported.elapsed() > BETWEEN_REPORTS && elapsed < pace.length {
                reported = Instant::now();
                self.print(pace);
            }
        }
        faults
    }

    fn sample(&mut self, quarter: usize) {
        for process in &mut self.processes {
            let Some(heap) = HeapProfile::of(process.pid) else { continue };
            process.history.0[quarter].extend(usage(process.pid, &heap));
            let smallest = &mut process.heaps[quarter / 2];
            if quarter % 2 == 1
                && smallest.as_ref().is_none_or(|it| heap.kilobytes() <= it.kilobytes())
            {
                *smallest = Some(heap);
            }
        }
        for (subject, sealed) in self.subjects.iter().zip(&mut self.sealed) {
            sealed.last = folder_size(&subject.folder().join("sealed"));
            sealed.most = sealed.most.max(sealed.last);
        }
    }

    pub fn faults(&self, pace: &Pace) -> Vec<String> {
        let mut faults = Vec::new();
        for Watched { name, pid, history, .. } in &self.processes {
            let ended = (!is_alive(*pid)).then(|| "it ended, unasked".into());
            faults.extend(
                history.faults().into_iter().chain(ended).map(|it| format!("{name}: {it}")),
            );
        }
        for (subject, Sealed { first, most, .. }) in self.subjects.iter().zip(&self.sealed) {
            let log = subject.log_size();
            println!("{subject}: the log holds {log} KB, of at most {most} KB that were sealed");
            let ceiling = sealed_ceiling(subject.kind, *first, log, pace.length.as_secs());
            if *most > ceiling {
                faults.push(format!("{subject}: the sealed folder took {most} KB, over {ceiling}"));
            }
        }
        faults
    }

    pub fn print(&self, pace: &Pace) {
        let headings = "uses,sessions,vanished,changes,kills,stops,cut short,compared,written MB";
        let headings: String = headings.split(',').map(|it| format!("{it:>11}")).collect();
        let elapsed = format!("after {}s", pace.start.elapsed().as_secs());
        println!("\n{elapsed:<16}{headings}  sealed KB: first, most, last");
        for (subject, Sealed { first, most, last }) in self.subjects.iter().zip(&self.sealed) {
            let it = &subject.tally;
            let counters =
                [&it.uses, &it.sessions, &it.vanished, &it.changes, &it.kills, &it.stops];
            let counts = counters.into_iter().chain([&it.cut_short, &it.comparisons]);
            let counts = counts.map(|it| it.load(SeqCst)).chain([it.written.load(SeqCst) >> 20]);
            let counts: String = counts.map(|it| format!("{it:>11}")).collect();
            println!("{:<16}{counts}  {first}, {most}, {last}", subject.to_string());
        }
        let [finished, abandoned] = self.server.runs.each_ref().map(|it| it.load(SeqCst));
        println!("the server: {finished} runs finished, and {abandoned} lost their client");
        let headings: String = MEASURES.map(|(name, _)| format!("{name:>26}")).concat();
        println!("\nthe level in each quarter so far, of which the first warms up; sizes in KB");
        println!("{:<28}{headings}", "");
        for Watched { name, history, .. } in &self.processes {
            let cell = |measure: usize| {
                let levels: String =
                    history.levels(measure).iter().map(|it| format!(" {it}")).collect();
                format!("{levels:>26}")
            };
            println!("{name:<28}{}", (0..MEASURES.len()).map(cell).collect::<String>());
        }
        println!("\nthe blocks that each heap has gained from the second quarter to the last");
        for Watched { name, heaps, .. } in &self.processes {
            if let [Some(second), Some(last)] = heaps {
                println!("{name:<28}{}", last.gains_since(second));
            }
        }
    }
}
