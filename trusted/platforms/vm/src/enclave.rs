//! Launches the bundle that the boot image names.

use std::sync::Arc;

use donjon_launcher::sandbox::write_id_maps;
use donjon_launcher::{
    Egress, EnclaveSupervisor, GuestNetwork, HostServices, Instance, Setup, Step, Surroundings,
};
use donjon_protocol::identity::{Identity, Name};

use crate::bundle::VerifiedBundle;
use crate::failure::{BootFailure, NO_CORE};
use crate::system::{CONTAINER_IDS, USERS};

#[derive(Clone)]
pub struct GuestLaunch {
    pub identity: Identity,
    pub bundle: VerifiedBundle,
    pub network: GuestNetwork,
    pub is_core_alone: bool,
    pub services: Arc<dyn HostServices>,
}

impl GuestLaunch {
    pub fn start(&self) -> donjon_launcher::Result<Arc<Instance>> {
        let egress = Egress::FromGuest(self.network);
        let setup = Setup::of_bundle(self.identity.clone(), self.bundle.folder(), &egress);
        let surroundings = Surroundings {
            executable: "/init".into(),
            is_core_alone: self.is_core_alone,
            egress,
            users: Some(USERS),
            map_ids: |keeper| {
                let mapped = write_id_maps(keeper, CONTAINER_IDS, CONTAINER_IDS);
                mapped.map(|()| None).step("give the container its user ids")
            },
            services: self.services.clone(),
        };
        Instance::start(surroundings, setup)
    }

    /// A core that ends is started again without a reboot, which on TDX would lock it.
    pub fn supervise(
        &self,
        name: &Name,
        disk_usage: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Result<Arc<EnclaveSupervisor>, BootFailure> {
        let launch = self.clone();
        let started = EnclaveSupervisor::start(name.clone(), move || launch.start(), disk_usage);
        started.map_err(|_| NO_CORE.into())
    }
}
