//! The log and the counters, which the enclave may write only after a client has seen the event.

use donjon_tests::eventually;

use super::Front;

impl Front {
    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log has `{text}`"), || self.log().contains(text).then_some(()));
    }

    #[track_caller]
    pub fn await_count(&self, name: &str, count: u64) {
        let reached = eventually(name, || Some(self.metric(name)).filter(|it| *it >= count));
        assert_eq!(reached, count, "{name}");
    }
}
