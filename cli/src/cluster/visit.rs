//! An owner's session with one member.

use anyhow::{Result, bail};
use donjon_client::record::Place;
use donjon_client::{Enclave, Opening, Session};
use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Inventory, Member, Roster};
use donjon_protocol::crypto::Signed;
use donjon_protocol::identity::Name;

use crate::context::Context;
use crate::terminal::notice;

pub struct Visit {
    pub enclave: Enclave,
    pub session: Session,
}

impl Visit {
    pub fn open(context: &Context, name: &Name) -> Result<Self> {
        Self::of(context.enclave(name)?)
    }

    /// No member's host can hold a command up for good, and so keep it from the others.
    pub fn of(enclave: Enclave) -> Result<Self> {
        let mut enclave = enclave.impatient();
        let session = enclave.open(Opening::Never)?;
        Ok(Self { enclave, session })
    }

    pub fn name(&self) -> &Name {
        &self.enclave.name
    }

    /// Its entry in the roster. `also_at` are addresses that it has been reached at.
    pub fn enrol(&mut self, context: &Context, also_at: &[String]) -> Result<Member> {
        let ClusterAnswer::Credentials(credentials) =
            self.session.cluster(ClusterRequest::Enrol)?
        else {
            bail!("`{}` gave no credentials", self.name());
        };
        let addresses = match &self.enclave.record.place {
            Place::Served(address) | Place::Connected(address) => vec![address.clone()],
            Place::Unknown => Vec::new(),
            Place::Local { listen } => {
                let socket =
                    context.home.enclave(self.name()).join(donjon_home::CALLERS).join("socket");
                let is_wild = |it: &&String| it.starts_with("0.0.0.0:") || it.starts_with("[::]:");
                let port = |it: &str| it.rsplit(':').next().map(str::to_owned);
                // An address that stands for all of them tells a peer nothing but the port.
                let public = listen.iter().find(|it| !is_wild(it)).or_else(|| {
                    also_at
                        .iter()
                        .find(|it| listen.as_deref().is_some_and(|own| port(own) == port(it)))
                });
                [socket.to_string_lossy().into()].into_iter().chain(public.cloned()).collect()
            }
        };
        let simulated_host = self.session.simulated_host();
        let serial = self.enclave.packed_as(&self.session).map_or(0, |packed| packed.serial);
        Ok(Member { name: self.name().clone(), credentials, addresses, simulated_host, serial })
    }

    pub fn inventory(&mut self) -> Result<Inventory> {
        match self.session.cluster(ClusterRequest::Inventory)? {
            ClusterAnswer::Inventory(inventory) => Ok(inventory),
            _ => bail!("`{}` gave no inventory", self.name()),
        }
    }

    /// Returns once the roster is sealed, and a rollback past it would be noticed.
    pub fn hand_over(&mut self, roster: Signed<Roster>) -> Result<()> {
        let answer = self.session.cluster(ClusterRequest::Roster(roster))?;
        if let ClusterAnswer::Restarting = answer {
            notice(format!("{} restarts, to take up distribution", self.name()));
            self.session.await_end();
            self.session = self.enclave.open(Opening::Routine)?;
        }
        Ok(self.enclave.confirm(&mut self.session, false).map(drop)?)
    }
}
