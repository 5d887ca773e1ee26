//! Connecting needs more stack than some programs give their threads: stunnel's have 64K, and
//! OpenSSL's asynchronous jobs 32K.

const SIZE: usize = 1 << 20;

/// Stays on the calling thread, since the PKCS#11 module may start none.
pub fn on_own_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(SIZE, work)
}
