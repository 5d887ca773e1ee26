//! The [`Image`] that the core drives.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use donjon_core::{
    CallHandler, CodeLoader, CommandHandler, Deployment, Image, Invocation, Lifecycle, PartBatches,
    ProgramRunner, Responder, Unpacker, folder,
};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::lua::Code;
use donjon_protocol::workload::{Area, NEEDED, Part};
use donjon_workload::workspace;
use parking_lot::{Mutex, MutexGuard};

use crate::code::{CodeFiles, FILES};
use crate::state::GlobalsSnapshot;
use crate::vm::{Vm, fault};
use crate::{c, watchdog};

/// Lua allows 200 nested C calls, and a C module may recurse further.
const STACK: usize = 2 << 20;

pub static IMAGE: Image =
    Image::new(&LUA).with_loader(&LUA).with_runner(&LUA).with_calls(&LUA).with_commands(&LUA);

static LUA: LuaImage = LuaImage { unpacked: Mutex::new(BTreeMap::new()), vm: OnceLock::new() };

struct LuaImage {
    unpacked: Mutex<BTreeMap<u64, Unpacked>>,
    /// Only a named enclave has one.
    vm: OnceLock<Mutex<BootedVm>>,
}

struct BootedVm {
    vm: Vm,
    last_deployment: u64,
}

#[derive(Default)]
struct Unpacked {
    code: CodeFiles,
    variables: Vec<(String, String)>,
}

impl Lifecycle for LuaImage {
    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        std::env::set_current_dir(folder::PATH).map_err(Fault::host)?;
        donjon_file_observer::observe_data_folder()?;
        watchdog::start()?;
        let vm = Vm::new().map_err(fault)?;
        self.vm.get_or_init(|| Mutex::new(BootedVm { vm, last_deployment: 0 }));
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK);
            thread.spawn_scoped(scope, || self.replay(deployments)).map(drop).map_err(Fault::limit)
        })
    }

    fn stack_size(&self) -> usize {
        STACK
    }

    fn terminate(&self, status: i32) -> ! {
        c::terminate(status)
    }
}

impl Unpacker for LuaImage {
    /// Code is kept out of the file system, where a script could rename it.
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        let (mut code, mut is_code) = (Vec::<(String, Vec<u8>)>::new(), false);
        let mut divert = |part: &mut Part| {
            match (&*part, code.last_mut()) {
                (Part::File(Area::Code, name), _) if !name.starts_with(NEEDED) => {
                    code.push((name.clone(), Vec::new()));
                    is_code = true;
                }
                (Part::Data(bytes), Some((_, text))) if is_code => text.extend(bytes.iter()),
                _ => is_code = false,
            }
            !is_code
        };
        let mut rest = parts.map(|batch| {
            let mut batch = batch?;
            batch.retain_mut(&mut divert);
            Ok(batch)
        });
        workspace::unpack(id, &mut rest)?;
        let variables = workspace::variables(id);
        let code = code.into_iter().map(|(name, text)| (name, text.into())).collect();
        self.unpacked.lock().insert(id, Unpacked { code, variables });
        Ok(())
    }

    fn discard(&self, id: u64) {
        self.unpacked.lock().remove(&id);
        workspace::discard(id);
    }
}

impl CodeLoader for LuaImage {
    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        let mut booted = self.booted()?;
        let Unpacked { code, variables } = self.publish(deployment)?;
        booted.vm.deploy(code, variables)?;
        booted.last_deployment = deployment.id;
        Ok(())
    }
}

impl ProgramRunner for LuaImage {
    fn run(&self, program: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        std::env::set_current_dir(folder::PATH).map_err(Fault::host)?;
        let (Unpacked { code, variables }, arguments) =
            (self.publish(program)?, arguments.to_vec());
        let run = move || {
            donjon_workload::abort(
                Vm::new().map_or_else(fault, |vm| vm.run(code, &variables, &arguments)),
            )
        };
        std::thread::Builder::new().stack_size(STACK).spawn(run).map_err(Fault::limit)?;
        c::console::flush_now_and_then()
    }
}

impl CallHandler for LuaImage {
    fn call(&self, call: Invocation, responder: Responder) {
        responder.respond(self.booted().and_then(|it| it.vm.call(&call.function, &call.arguments)));
    }
}

impl CommandHandler for LuaImage {
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let (command, booted) = (decode(message).map_err(Fault::failed)?, self.booted()?);
        booted.vm.run_command(command, booted.last_deployment).map(|report| encode(&report))
    }
}

impl LuaImage {
    fn booted(&self) -> Result<MutexGuard<'_, BootedVm>, Fault> {
        let vm = self.vm.get().ok_or_else(|| Fault::failed("this enclave is for one run"));
        vm.map(|vm| vm.try_lock().unwrap_or_else(|| watchdog::queue(|| vm.lock())))
    }

    fn publish(&self, deployment: &Deployment) -> Result<Unpacked, Fault> {
        if deployment.contents.has_release() {
            return Err(Fault::failed("a lua enclave takes .lua files, not a release"));
        }
        donjon_workload::libraries::provide(deployment)?;
        workspace::publish(deployment.id)?;
        Ok(self.unpacked.lock().remove(&deployment.id).unwrap_or_default())
    }

    /// Makes a later deployment's modules available early. A snapshot may need a C module of an
    /// earlier deployment that this one has since replaced.
    fn lend_modules(&self, deployment: &Deployment) -> Result<(), Fault> {
        let (unpacked, mut files) = (self.unpacked.lock(), FILES.lock());
        for (name, bytes) in unpacked.get(&deployment.id).iter().flat_map(|it| &it.code) {
            if !matches!(Code::of(name), Code::Script(_)) {
                files.entry(name.clone()).or_insert_with(|| bytes.clone());
            }
        }
        donjon_workload::libraries::provide(deployment).map(drop)
    }

    /// Runs the deployments and restores the snapshot, in the order in which they were made. A
    /// failure is only logged, since the owner must be able to deploy a fix.
    fn replay(&self, deployments: &[Deployment]) {
        let log = |fault: Fault| donjon_workload::remark(&fault.message);
        let load = |deployments: &[Deployment]| {
            for deployment in deployments {
                if let Err(fault) = self.load(deployment) {
                    log(fault);
                    self.booted().into_iter().for_each(|mut it| it.vm.has_failed_at_boot = true);
                }
                self.discard(deployment.id);
            }
        };
        let snapshot = GlobalsSnapshot::sealed().map_err(log).ok().flatten();
        let seen = snapshot.as_ref().map_or(0, |snapshot| snapshot.last_deployment);
        let (before, after) = deployments.split_at(deployments.partition_point(|it| it.id <= seen));
        load(before);
        if let Some(snapshot) = snapshot {
            after.iter().for_each(|later| self.lend_modules(later).unwrap_or_else(log));
            self.booted().and_then(|it| it.vm.restore(&snapshot)).unwrap_or_else(log);
        }
        load(after);
    }
}
