//! How the disk and the memory are shared out: what fits, and what work is due.
//!
//! Nothing is written in place, so the files may not take all of the disk. The rest is for the
//! journal, the reserve, and the copies that cleaning makes.

use donjon_tree::SpaceUsage;

const KB: u64 = 1 << 10;
const MB: u64 = 1 << 20;
/// How much garbage is tolerated on top of the share that grows with the live data: while files are
/// changing, and when the folder is at rest.
const SLACK: u64 = 8 * MB;
const SLACK_AT_REST: u64 = 256 * KB;

/// What is known of the host's disk, as of the last commit.
#[derive(Clone, Copy, Default)]
pub struct DiskBudget {
    /// What the folder takes, plus what the host has left.
    pub total: u64,
    pub journal: u64,
    /// The part of the journal that a boot has to apply.
    pub journalled_edits: u64,
    pub reserve: u64,
    /// The size of the dead segments that are yet to be removed.
    pub dead: u64,
    /// How many nodes may be dirty.
    pub dirty_nodes: usize,
}

#[derive(Clone, Copy)]
pub struct SpaceAccount {
    pub budget: DiskBudget,
    pub usage: SpaceUsage,
}

impl SpaceAccount {
    pub fn used(&self) -> u64 {
        (self.usage.live + self.usage.dirty).saturating_add(self.usage.reserved)
    }

    /// How much more the files may take.
    pub fn free(&self) -> u64 {
        let total = self.budget.total;
        let margin = total / 10 + (total / 10).min(16 * MB) + 128 * KB;
        total.saturating_sub(margin).saturating_sub(self.used())
    }

    /// What the folder takes of the disk now.
    pub fn on_disk(&self) -> u64 {
        let Self { budget, usage } = self;
        let segments = usage.size - usage.unflushed_blocks - usage.unflushed_nodes;
        segments + budget.journal + budget.reserve + budget.dead
    }

    /// What the disk will have left once all is written.
    pub fn spare(&self) -> u64 {
        let Self { budget, usage } = self;
        let taken = usage.size + usage.dirty + usage.edits;
        budget.total.saturating_sub(taken + budget.journal + budget.reserve + budget.dead)
    }

    /// What must be spare for cleaning to go on.
    fn workspace(&self) -> u64 {
        self.segment_size() + self.budget.total.min(1024 * MB) / 32 + 64 * KB
    }

    pub fn can_write(&self, size: u64) -> bool {
        self.spare() >= self.workspace() + size
    }

    /// Whether a change may write `size` bytes, and take `growth` more for good.
    pub fn fits(&self, size: u64, growth: u64) -> bool {
        self.can_write(size) && self.free() >= growth
    }

    /// A segment is small enough for the reserve to cover cleaning it. Past 32G of live data
    /// segments grow, since the host limits the number of files.
    pub fn segment_size(&self) -> u64 {
        let (live, most) = (self.usage.live, (self.budget.total / 64).max(64 * KB));
        (live / 2048).clamp((live / 4).clamp(4 * MB, 16 * MB).min(most), 1024 * MB)
    }

    /// The reserve is not made larger than this, and is made smaller when it is twice as large.
    pub fn reserve_size(&self) -> u64 {
        self.usage.live / 8
    }

    fn garbage(&self) -> u64 {
        self.usage.size.saturating_sub(self.usage.live + self.usage.dirty)
    }

    pub fn wants_cleaning(&self, is_at_rest: bool) -> bool {
        let slack = if is_at_rest { SLACK_AT_REST } else { SLACK };
        self.garbage() > self.usage.live / 2 + slack || self.is_short_of_space(3)
    }

    /// If so, writers do a share of the cleaning.
    pub fn is_behind_with_cleaning(&self) -> bool {
        self.garbage() + self.budget.dead > self.usage.live / 8 * 5 + SLACK
            || self.is_short_of_space(2)
    }

    /// How many bytes a writer must clean for each byte that it writes, to free as much as it
    /// takes.
    pub fn cleaning_share(&self) -> u64 {
        self.usage.size.div_ceil(self.garbage().max(1)).clamp(4, 32)
    }

    fn is_short_of_space(&self, workspaces: u64) -> bool {
        self.spare() < workspaces * self.workspace() && self.garbage() > self.workspace()
    }

    pub fn wants_flush(&self) -> bool {
        self.usage.unflushed_blocks >= self.most_unflushed() / 2 || self.usage.edits >= 256 * KB
    }

    fn most_unflushed(&self) -> u64 {
        (self.usage.live / 16).max(self.spare() / 128).clamp(2 * MB, 8 * MB)
    }

    /// If so, writers wait for a commit. On a nearly full disk, the reserve is large enough for
    /// that commit.
    pub fn is_behind_with_commits(&self) -> bool {
        // The record of these edits must leave space for the checkpoint that follows it.
        let most_edits = (self.budget.total / 32).clamp(16 * KB, 512 * KB);
        self.usage.unflushed_blocks >= self.most_unflushed() || self.usage.edits >= most_edits
    }

    /// How near a checkpoint is, in percent: at 100 it is due. Checkpoints bound both a boot's work
    /// and the memory in use.
    fn checkpoint_due(&self) -> u64 {
        let Self { budget, usage } = self;
        let share = (budget.total / 64).max(64 * KB);
        let parts = [
            (budget.journal, share.min(8 * MB)),
            (budget.journalled_edits, 2 * MB),
            (usage.dirty + usage.unflushed_nodes, share.min(16 * MB)),
            (usage.dirty_nodes as u64, budget.dirty_nodes as u64),
        ];
        parts.into_iter().map(|(part, most)| part * 100 / most).max().unwrap_or(0)
    }

    pub fn wants_checkpoint(&self, is_at_rest: bool) -> bool {
        self.checkpoint_due() >= 100 || is_at_rest && self.budget.journal >= 256 * KB
    }

    pub fn is_behind_with_checkpoints(&self) -> bool {
        self.checkpoint_due() >= 150
    }

    /// If so, even deleting is refused, since each deletion holds memory until the disk works
    /// again.
    pub fn is_out_of_memory(&self) -> bool {
        self.usage.dirty_nodes > 8 * self.budget.dirty_nodes || self.usage.edits >= MB
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn space(live: u64, garbage: u64) -> SpaceAccount {
        let usage = SpaceUsage { size: live + garbage, live, ..SpaceUsage::default() };
        SpaceAccount { budget: DiskBudget { total: usage.size, ..DiskBudget::default() }, usage }
    }

    #[test]
    fn segments_stay_near_the_size_of_the_reserve_until_they_would_be_too_many() {
        for gigabytes in [1, 20, 32] {
            assert_eq!(space(gigabytes << 30, 0).segment_size(), 16 * MB);
        }
        assert_eq!(space(1 << 40, 0).segment_size(), 512 * MB);
    }

    #[test]
    fn a_writer_frees_as_much_as_it_writes() {
        for percent in [4, 10, 25, 60] {
            assert!(space((100 - percent) * MB, percent * MB).cleaning_share() * percent >= 100);
        }
    }
}
