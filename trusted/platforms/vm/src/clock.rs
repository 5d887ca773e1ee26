//! Corrects a clock whose rate the kernel has measured wrongly.
//!
//! Except on TDX, the kernel times the processor's counter against the PIT. If a busy host pauses
//! the VM just then, the result can be many times too low. The kernel logs that another timer
//! disagrees, and uses the result all the same.

use std::{fs, io};

use crate::failure::{BAD_CLOCK, Because, BootFailure};
use crate::system::kernel_log;
use crate::{attribute, is_tdx_guest};

const DISAGREEMENT: &str = ";tsc: PIT calibration deviates from ";
const SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
/// Slower to read than the counter, but it states its own rate.
const SPARE_SOURCE: &str = "hpet";

pub fn correct() -> Result<(), BootFailure> {
    // TDX fixes the counter's rate, and nothing may make it count by a timer of the host's.
    if is_tdx_guest() || !kernel_log().because(BAD_CLOCK)?.contains(DISAGREEMENT) {
        return Ok(());
    }
    fs::write(SOURCE, SPARE_SOURCE).because(BAD_CLOCK)?;
    if attribute(SOURCE) != SPARE_SOURCE {
        return Err(BAD_CLOCK.into());
    }
    // The date has run ahead during the boot.
    let date = attribute("/sys/class/rtc/rtc0/since_epoch").parse().map_err(|_| BAD_CLOCK)?;
    set_date(date).because(BAD_CLOCK)
}

#[allow(unsafe_code)]
fn set_date(seconds: libc::time_t) -> io::Result<()> {
    let date = libc::timespec { tv_sec: seconds, tv_nsec: 0 };
    // SAFETY: the call only reads `date`.
    match unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &date) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
