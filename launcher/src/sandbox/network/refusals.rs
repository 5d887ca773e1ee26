//! Keeps refusals from flooding the log: each is told once, and its repeats are counted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const MAX_DISTINCT: usize = 256;
const FIRST_INTERVAL: Duration = Duration::from_secs(10);
/// A line that has not been repeated for this long may also give its place to another.
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);
const TOO_MANY: &str = "too many different refusals by the network; further ones are only counted";

struct LoggedRefusal {
    repeats: u64,
    told: Instant,
    interval: Duration,
}

#[derive(Default)]
pub struct RefusalLog {
    lines: BTreeMap<String, LoggedRefusal>,
    due: Option<Instant>,
}

impl RefusalLog {
    /// Gives what is to be logged now.
    pub fn add(&mut self, mut text: String, now: Instant) -> Option<String> {
        if self.lines.len() >= MAX_DISTINCT && !self.lines.contains_key(&text) {
            self.lines.retain(|_, line| line.repeats > 0 || now < line.told + LONGEST_INTERVAL);
            if self.lines.len() >= MAX_DISTINCT {
                text = TOO_MANY.into();
            }
        }
        if let Some(line) = self.lines.get_mut(&text) {
            line.repeats += 1;
            self.due = self.due.into_iter().chain([line.told + line.interval]).min();
            return None;
        }
        self.lines.insert(
            text.clone(),
            LoggedRefusal { repeats: 0, told: now, interval: FIRST_INTERVAL },
        );
        Some(text)
    }

    /// When [`Self::summaries`] will next have something.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn summaries(&mut self, now: Instant) -> Vec<String> {
        let mut summaries = Vec::new();
        self.due = None;
        for (text, line) in self.lines.iter_mut().filter(|(_, line)| line.repeats > 0) {
            if now < line.told + line.interval {
                self.due = self.due.into_iter().chain([line.told + line.interval]).min();
                continue;
            }
            let times = if line.repeats == 1 { "time" } else { "times" };
            summaries.push(format!("{text} ({} more {times})", line.repeats));
            *line = LoggedRefusal {
                repeats: 0,
                told: now,
                interval: LONGEST_INTERVAL.min(line.interval * 4),
            };
        }
        summaries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_repeat_is_counted_in_ever_fewer_lines() {
        let (mut refusals, start) = (RefusalLog::default(), Instant::now());
        assert_eq!(refusals.add("no".into(), start).as_deref(), Some("no"));
        assert_eq!(refusals.due(), None);
        let mut told = Vec::new();
        for now in (1..=210).map(|second| start + Duration::from_secs(second)) {
            assert_eq!(refusals.add("no".into(), now), None);
            if refusals.due().is_some_and(|due| due <= now) {
                told.extend(refusals.summaries(now));
            }
        }
        assert_eq!(told, ["no (10 more times)", "no (40 more times)", "no (160 more times)"]);
        assert_eq!(refusals.due(), None);
    }

    #[test]
    fn distinct_lines_are_bounded_until_old_ones_have_gone_quiet() {
        let (mut refusals, now) = (RefusalLog::default(), Instant::now());
        let told: Vec<_> = (0..1000).flat_map(|it| refusals.add(it.to_string(), now)).collect();
        assert_eq!(told[MAX_DISTINCT..], [TOO_MANY]);
        assert_eq!(refusals.add("new".into(), now + LONGEST_INTERVAL).as_deref(), Some("new"));
    }
}
