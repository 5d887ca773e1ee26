//! A figure beside its peer's, and whether it meets its target.

use serde::{Deserialize, Serialize};

use crate::samples::{MEGABYTE, Ratio};

/// The factor by which a size or a count may be wrong if it was taken once. The page calls it a tenth.
const TAKEN_ONCE: f64 = 1.1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub title: String,
    pub platform: String,
    pub figures: Vec<Figure>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    pub what: String,
    pub unit: Unit,
    pub ours: f64,
    pub peer: Option<(String, f64)>,
    /// `None` if it was taken once.
    pub noise: Option<Noise>,
    pub target: Target,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Noise {
    /// Of the figure's ratio to its peer's, as in [`Ratio`].
    pub error: f64,
    /// The peer against itself.
    pub control: Ratio,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Target {
    /// The figure is only reported.
    None,
    /// At most this many times the peer's.
    Ratio(f64),
    /// At most this much above the peer's.
    Added(f64),
    AtMost(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Met,
    Missed,
    NotResolved,
}

impl Verdict {
    pub const ALL: [Self; 3] = [Self::Met, Self::Missed, Self::NotResolved];

    pub fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "missed",
            Self::NotResolved => "not resolved",
        }
    }
}

impl Unit {
    /// To three digits.
    fn show(self, amount: f64) -> String {
        let (scale, name) = match (self, amount.abs()) {
            (_, 0.0) => return "0".into(),
            (Self::Count, _) => (1.0, ""),
            (Self::Bytes, ..MEGABYTE) => (1024.0, " KB"),
            (Self::Bytes, _) => (MEGABYTE, " MB"),
            (Self::Seconds, ..1e-3) => (1e-6, " µs"),
            (Self::Seconds, ..1.0) => (1e-3, " ms"),
            (Self::Seconds, _) => (1.0, " s"),
        };
        let number = amount / scale;
        let decimals = [100.0, 10.0].iter().filter(|it| number.abs() < **it).count();
        format!("{number:.decimals$}{name}")
    }
}

impl Noise {
    /// The factor by which the figure may be wrong: its own error, or the farthest that the
    /// control's interval reaches from 1.
    fn width(self) -> f64 {
        let Ratio { value, error } = self.control;
        self.error.max(error * value.max(1.0 / value))
    }
}

fn with_interval(Ratio { value, error }: Ratio) -> String {
    format!("{value:.2} ({:.2}–{:.2})", value / error, value * error)
}

impl Figure {
    fn theirs(&self) -> f64 {
        self.peer.as_ref().map_or(0.0, |(_, amount)| *amount)
    }

    /// The figure divided by the most that its target allows.
    pub fn share_of_target(&self) -> Option<f64> {
        let most = match self.target {
            Target::None => return None,
            Target::Ratio(most) => most * self.theirs(),
            Target::Added(most) => most + self.theirs(),
            Target::AtMost(most) => most,
        };
        Some(if self.ours <= 0.0 { 0.0 } else { self.ours / most })
    }

    pub fn verdict(&self) -> Option<Verdict> {
        let is_race = self.peer.is_some() && self.unit == Unit::Seconds;
        let width =
            self.noise.map_or(if is_race { f64::INFINITY } else { TAKEN_ONCE }, Noise::width);
        self.share_of_target().map(|share| match () {
            () if share * width <= 1.0 => Verdict::Met,
            () if share / width > 1.0 => Verdict::Missed,
            () => Verdict::NotResolved,
        })
    }

    /// What it is, ours, the peer's, the ratio, the control, and the target with its verdict.
    pub fn cells(&self) -> [String; 6] {
        let unit = self.unit;
        let peer = self.peer.as_ref().map(|(name, it)| format!("{}, {name}", unit.show(*it)));
        let value = self.ours / self.theirs();
        let ratio = peer.as_ref().map(|_| match self.noise {
            Some(Noise { error, .. }) => with_interval(Ratio { value, error }),
            None => format!("{value:.2}"),
        });
        let control = self.noise.map(|it| with_interval(it.control)).unwrap_or_default();
        let target = match self.target {
            Target::None => String::new(),
            Target::Ratio(most) => format!("{most:.2}"),
            Target::Added(most) => format!("+{}", unit.show(most)),
            Target::AtMost(most) => unit.show(most),
        };
        let target = self.verdict().map(|verdict| format!("{target}, {}", verdict.name()));
        let [peer, ratio, target] = [peer, ratio, target].map(Option::unwrap_or_default);
        [self.what.clone(), unit.show(self.ours), peer, ratio, control, target]
    }
}

#[cfg(test)]
pub mod tests {
    use super::Verdict::*;
    use super::*;

    const QUIET: Noise = Noise { error: 1.0, control: Ratio { value: 1.0, error: 1.0 } };

    pub fn figure(what: &str, ours: f64, theirs: f64, target: Target) -> Figure {
        let peer = Some(("peer".into(), theirs));
        Figure { what: what.into(), unit: Unit::Seconds, ours, peer, noise: Some(QUIET), target }
    }

    #[test]
    fn a_target_is_met_up_to_its_limit() {
        let verdicts = |ours: f64, target| {
            [ours, ours + 0.001].map(|ours| figure("", ours, 2.0, target).verdict())
        };
        for (limit, target) in
            [(3.0, Target::Ratio(1.5)), (3.0, Target::Added(1.0)), (0.0, Target::AtMost(0.0))]
        {
            assert_eq!(verdicts(limit, target), [Some(Met), Some(Missed)]);
        }
        assert_eq!(verdicts(9.0, Target::None), [None; 2]);
    }

    #[test]
    fn noise_that_is_wider_than_the_margin_leaves_the_target_not_resolved() {
        let control = |value, error| Some(Noise { control: Ratio { value, error }, ..QUIET });
        let verdicts = |noise| {
            let at = |ours| Figure { noise, ..figure("", ours, 1.0, Target::Ratio(1.0)) };
            [0.5, 0.9, 1.1, 2.0].map(|ours| at(ours).verdict().unwrap())
        };
        assert_eq!(verdicts(control(1.02, 1.03)), [Met, Met, Missed, Missed]);
        let own = Some(Noise { error: 1.2, ..QUIET });
        for noise in [control(1.2, 1.0), control(0.8, 1.0), control(1.0, 1.2), own] {
            assert_eq!(verdicts(noise), [Met, NotResolved, NotResolved, Missed]);
        }
        assert_eq!(verdicts(None), [NotResolved; 4]);
        let size = |ours| Figure {
            unit: Unit::Bytes,
            noise: None,
            ..figure("", ours, 1.0, Target::Ratio(1.0))
        };
        assert_eq!(
            [0.9, 0.99, 1.2].map(|it| size(it).verdict().unwrap()),
            [Met, NotResolved, Missed]
        );
    }
}
