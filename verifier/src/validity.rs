//! The time in which a certificate, a list or a signed document may be relied on.

use jiff::Timestamp;

use crate::{FailedCheck, Reason};

pub(crate) struct Validity {
    pub item: String,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// Names the item that expired first or, failing that, the one that becomes valid last.
pub(crate) fn check(items: &[Validity], at: Timestamp) -> Result<(), Reason> {
    // Certificates count in whole seconds, and are still valid during their last second.
    let at = Timestamp::from_second(at.as_second()).unwrap_or(at);
    let expired = items.iter().filter(|item| item.until < at).min_by_key(|item| item.until);
    if let Some(Validity { item, until, .. }) = expired {
        return Err(Reason::new(FailedCheck::Validity, format!("{item} expired at {until}"))
            .detail("time:", at)
            .fix("get fresh collateral, or judge old evidence as of its own time with --at"));
    }
    let early = items.iter().filter(|item| at < item.from).max_by_key(|item| item.from);
    if let Some(Validity { item, from, .. }) = early {
        return Err(Reason::new(
            FailedCheck::Validity,
            format!("{item} is not valid until {from}"),
        )
        .detail("time:", at)
        .fix("check this machine's clock, or use the collateral that was current then"));
    }
    Ok(())
}
