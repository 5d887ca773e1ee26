//! The few parts that nearly every other part needs.

use donjon_protocol::identity::Identity;

use crate::host::HostCalls;
use crate::image::Image;
use crate::logs::CoreLogs;
use crate::state::StateTracker;

#[derive(Clone, Copy)]
pub struct CommonParts {
    pub identity: &'static Identity,
    pub image: &'static Image,
    pub host: &'static HostCalls,
    pub logs: &'static CoreLogs,
    pub state: &'static StateTracker,
}
