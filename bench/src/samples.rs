//! Repeated measurements.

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

    pub fn spread(&self) -> f64 {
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

/// A process may be fast or slow for its whole life, depending on where its memory lies or which
/// core it wakes on. So each round starts both sides anew, and they take turns to start first.
/// `compare` gives samples for each of its figures, whose medians are the round's.
pub fn with_fresh_processes<Ours, Peer>(
    rounds: usize,
    mut start_ours: impl FnMut() -> Ours,
    mut start_peer: impl FnMut() -> Peer,
    mut compare: impl FnMut(&mut Ours, &mut Peer) -> Vec<[Samples; 2]>,
) -> Vec<[Samples; 2]> {
    let mut figures = Vec::<[Samples; 2]>::new();
    for round in 0..rounds {
        let early_peer = (round % 2 == 1).then(&mut start_peer);
        let (mut ours, mut peer) = (start_ours(), early_peer.unwrap_or_else(&mut start_peer));
        let compared = compare(&mut ours, &mut peer);
        figures.resize_with(compared.len(), Default::default);
        for (all, this_round) in figures.iter_mut().flatten().zip(compared.iter().flatten()) {
            all.0.push(this_round.median());
        }
    }
    figures
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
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
}
