//! Repeated measurements, and the line that sets one beside its peer's.

use std::time::Instant;

pub const MEGABYTE: f64 = (1 << 20) as f64;

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn spread(&self) -> f64 {
        (self.quantile(0.75) - self.quantile(0.25)) / 2.0
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self(self.0.iter().copied().map(change).collect())
    }
}

/// After a round to warm up. The sides take turns to go first, so that drift falls on both.
pub fn in_turns(
    rounds: usize,
    mut ours: impl FnMut() -> f64,
    mut peer: impl FnMut() -> f64,
) -> [Samples; 2] {
    let _warm_up = (ours(), peer());
    let mut samples = <[Samples; 2]>::default();
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            samples[side].0.push(if side == 0 { ours() } else { peer() });
        }
    }
    samples
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
}

impl Unit {
    fn show(self, samples: &Samples) -> String {
        let median = samples.median();
        let (scale, name) = match self {
            Self::Bytes => (MEGABYTE, "MB"),
            Self::Seconds if median.abs() < 1e-3 => (1e-6, "us"),
            Self::Seconds => (1e-3, "ms"),
        };
        format!("{:>7.1} ±{:>5.1} {name}", median / scale, samples.spread() / scale)
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The figure is only reported.
    None,
    /// At most this many times the peer's.
    Ratio(f64),
    /// Less than this many megabytes above the peer's.
    AddedMegabytes(f64),
}

impl Target {
    fn judge(self, ours: f64, peer: f64) -> String {
        let (target, met) = match self {
            Self::None => return "no target".into(),
            // A difference of noisy figures can be negative, and then shows nothing.
            Self::Ratio(most) => (format!("{most:.2}x"), ours > 0.0 && ours <= most * peer),
            Self::AddedMegabytes(most) => {
                let added = (ours - peer) / MEGABYTE;
                (format!("+{most} MB, is {added:+.1}"), added < most)
            }
        };
        format!("target {target}  {}", if met { "met" } else { "MISSED" })
    }
}

pub fn print(what: &str, peer_name: &str, [ours, peer]: &[Samples; 2], unit: Unit, target: Target) {
    println!(
        "  {what:<28}{}  {peer_name:>14}{}  {:>5.2}x  {}",
        unit.show(ours),
        unit.show(peer),
        ours.median() / peer.median(),
        target.judge(ours.median(), peer.median())
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_the_median_nor_the_spread() {
        let samples = Samples(vec![900.0, 2.0, 1.0, 4.0, 3.0]);
        assert_eq!((samples.median(), samples.spread()), (3.0, 1.0));
        assert_eq!(Samples(vec![1.0, 2.0]).median(), 1.5);
    }

    #[test]
    fn a_target_is_met_up_to_its_limit() {
        assert!(Target::Ratio(1.5).judge(3.0, 2.0).ends_with("met"));
        assert!(Target::Ratio(1.5).judge(3.1, 2.0).ends_with("MISSED"));
        assert!(Target::AddedMegabytes(1.0).judge(2.5 * MEGABYTE, MEGABYTE).ends_with("MISSED"));
    }
}
