//! Measures a bundle, and has its platform work out how to launch it.

use std::time::Duration;

use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::Identity;

use super::{Egress, Launcher};
use crate::bundle::{Label, Tree};
use crate::jail::{self, JailPlan, WEAK_SANDBOX_VARIABLE};
use crate::platforms::{self, MeasuredBundle};
use crate::{Error, Result, sandbox};

/// One launch, ready to start.
pub struct Setup {
    /// As measured: with the hash that the files have now.
    pub identity: Identity,
    pub plan: JailPlan,
    /// For a workload that runs apart from its core. `plan` is then the core's.
    pub sandbox: Option<sandbox::SandboxPlan>,
    /// The launcher answers requests for evidence and sealing keys only if this is simulated.
    pub evidence: EvidenceKind,
    /// How much memory the process in the jail may have resident.
    pub resident_limit: u64,
    /// How long the enclave may take to connect to its launcher.
    pub start_timeout: Duration,
    /// Files that the launch needs. They are removed once the process has been reaped.
    pub scratch: Option<tempfile::TempDir>,
}

impl Setup {
    pub fn new(launcher: &Launcher, label: &Label, tree: &Tree) -> Result<Self> {
        let files = &tree.files()?;
        let identity = Identity { tree: Tree::digest_of(files), ..label.identity.clone() };
        if identity.tree != tree.digest {
            let folder = tree.root();
            crate::log(format_args!(
                "donjon: the cached files in {} were changed; delete their folder",
                folder.display()
            ));
        }
        let platform = platforms::of(identity.platform);
        let mut setup =
            platform.set_up(launcher, MeasuredBundle { identity, label, tree, files })?;
        let connects = !setup.plan.connect.is_empty();
        setup.keep_within(&launcher.egress)?;
        let makes_sockets = setup.plan.makes_unix_sockets;
        match jail::missing_protection(jail::landlock_version(), connects, makes_sockets) {
            None => {}
            Some(missing) if std::env::var(WEAK_SANDBOX_VARIABLE).is_ok_and(|it| it == "1") => {
                crate::log(format_args!("donjon: warning: {missing}"));
            }
            Some(missing) => {
                let consent = format!("{WEAK_SANDBOX_VARIABLE}=1 runs without that");
                return Err(Error::Unusable(format!("{missing} or newer; {consent}")));
            }
        }
        Ok(setup)
    }

    /// The jail can limit ports, but not addresses. So it opens only the ports at which the host
    /// allows any address. For the others, a `tls` enclave passes its socket to the launcher, which
    /// checks the address and connects it. An enclave that cannot do that is refused.
    fn keep_within(&mut self, egress: &Egress) -> Result<()> {
        let Identity { platform, kind, .. } = self.identity;
        let asks_launcher = platform.capabilities().takes_descriptors && !kind.runs_code();
        let checked = self.plan.connect.iter().find(|port| !egress.leaves_unchecked(**port));
        if let Some(port) = checked.filter(|_| !asks_launcher) {
            return Err(Error::Unusable(format!(
                "the server cannot keep an enclave of one process from its own addresses at port \
                 {port}; its operator can give `donjon serve` --allow-connect-unchecked {port}"
            )));
        }
        self.plan.connect.retain(|port| egress.leaves_unchecked(*port));
        Ok(())
    }
}
