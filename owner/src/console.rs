//! How an operation reaches the person for whom it works.

use donjon_admin::owner_key::Passphrase;
use donjon_protocol::identity::Name;
use donjon_session::Attested;

/// The texts may hold the words of a host or a workload, so escape them for a terminal.
pub trait Console {
    /// Something that the user should know of, beside the result.
    fn notice(&self, text: &str);

    /// An enclave has been attested after an `event`, such as "is running". `is_result` is false
    /// where that was only a step of another operation.
    fn announce(
        &self,
        name: &Name,
        event: &str,
        attested: &Attested,
        is_result: bool,
    ) -> anyhow::Result<()>;

    /// Gives what to call with the bytes done and the bytes in all, as a transfer goes on.
    fn progress(&self, what: &'static str) -> Box<dyn FnMut(u64, u64)>;

    /// Runs `work`, which may take minutes. `what` says at any moment what it waits for.
    fn while_waiting(&self, what: &(dyn Fn() -> String + Sync), work: &mut dyn FnMut());

    /// Whether there is anyone to ask.
    fn can_ask(&self) -> bool;

    /// Fails unless the user says yes.
    fn confirm(&self, question: &str) -> anyhow::Result<()>;

    /// That of the owner's key. It is asked for only if the key has one.
    fn passphrase(&self) -> anyhow::Result<Passphrase>;
}
