//! A figure beside its peer's, and whether it meets its target.

use serde::{Deserialize, Serialize};

use crate::samples::{MEGABYTE, Samples};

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
    pub ours: Reading,
    pub peer: Option<(String, Reading)>,
    pub target: Target,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    pub median: f64,
    /// Half the interquartile range.
    pub spread: f64,
}

impl From<&Samples> for Reading {
    fn from(samples: &Samples) -> Self {
        Self { median: samples.median(), spread: samples.spread() }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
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

    fn show_reading(self, Reading { median, spread }: Reading) -> String {
        match (100.0 * spread / median.abs()).round() {
            percent if percent >= 1.0 && percent.is_finite() => {
                format!("{} ±{percent}%", self.show(median))
            }
            _ => self.show(median),
        }
    }
}

impl Figure {
    fn theirs(&self) -> f64 {
        self.peer.as_ref().map_or(0.0, |(_, reading)| reading.median)
    }

    /// The figure divided by the most that its target allows. More than 1 is a miss.
    pub fn share_of_target(&self) -> Option<f64> {
        let (ours, theirs) = (self.ours.median, self.theirs());
        let (amount, most) = match self.target {
            Target::None => return None,
            // A difference of noisy figures can be negative, and then shows nothing.
            Target::Ratio(_) if ours <= 0.0 || theirs <= 0.0 => return Some(f64::INFINITY),
            Target::Ratio(most) => (ours, most * theirs),
            Target::Added(most) => (ours - theirs, most),
            Target::AtMost(most) => (ours, most),
        };
        Some(if amount <= 0.0 { 0.0 } else { amount / most })
    }

    pub fn is_missed(&self) -> bool {
        self.share_of_target().is_some_and(|share| share > 1.0)
    }

    /// What it is, ours, the peer's, the ratio and the target.
    pub fn cells(&self) -> [String; 5] {
        let (unit, ours, theirs) = (self.unit, self.ours.median, self.theirs());
        let peer = self.peer.as_ref();
        let peer = peer.map(|(name, reading)| format!("{}, {name}", unit.show_reading(*reading)));
        let (ratio, target) = match self.target {
            Target::Ratio(most) => {
                // A narrow miss must not read like its target.
                let differs =
                    |it: &usize| format!("{:.it$}", ours / theirs) != format!("{most:.it$}");
                let decimals = (2..6).find(|it| !self.is_missed() || differs(it)).unwrap_or(6);
                (format!("{:.decimals$}", ours / theirs), format!("{most:.decimals$}"))
            }
            Target::Added(most) => {
                let sign = if ours < theirs { "" } else { "+" };
                (format!("{sign}{}", unit.show(ours - theirs)), format!("+{}", unit.show(most)))
            }
            Target::AtMost(most) => (String::new(), unit.show(most)),
            Target::None if peer.is_some() => (format!("{:.2}", ours / theirs), String::new()),
            Target::None => Default::default(),
        };
        [self.what.clone(), unit.show_reading(self.ours), peer.unwrap_or_default(), ratio, target]
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn figure(what: &str, ours: f64, theirs: f64, target: Target) -> Figure {
        let [ours, theirs] = [ours, theirs].map(|median| Reading { median, spread: 0.0 });
        Figure {
            what: what.into(),
            unit: Unit::Seconds,
            ours,
            peer: Some(("peer".into(), theirs)),
            target,
        }
    }

    #[test]
    fn a_target_is_met_up_to_its_limit() {
        let is_missed = |ours, target| figure("", ours, 2.0, target).is_missed();
        assert!(!is_missed(3.0, Target::Ratio(1.5)) && is_missed(3.1, Target::Ratio(1.5)));
        assert!(!is_missed(3.0, Target::Added(1.0)) && is_missed(3.1, Target::Added(1.0)));
        assert!(!is_missed(0.0, Target::AtMost(0.0)) && is_missed(1e-9, Target::AtMost(0.0)));
        assert!(!is_missed(9.0, Target::None) && is_missed(-1.0, Target::Ratio(1.5)));
    }

    #[test]
    fn a_narrow_miss_shows_in_the_digits() {
        let cells = figure("it", 1.032e-3, 1e-3, Target::Ratio(1.03)).cells();
        assert_eq!(cells, ["it", "1.03 ms", "1.00 ms, peer", "1.032", "1.030"]);
    }
}
