//! The [`Image`] that the core drives.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use donjon_core::{
    CallHandler, CodeLoader, Deployment, Image, Invocation, Lifecycle, PartBatches, ProgramRunner,
    Responder, Unpacker, folder,
};
use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;
use donjon_workload::{libraries, shares_the_cores_process, workspace};
use parking_lot::{Mutex, RwLock};

use crate::modules::{DeployedLibraries, DeployedLibrary};
use crate::{call, clock, crash, input, process};

/// How long calls that are under way may hold up a stop.
const LAST_CALLS: Duration = Duration::from_secs(2);

pub static IMAGE: Image =
    Image::new(&NATIVE).with_loader(&NATIVE).with_runner(&NATIVE).with_calls(&NATIVE);

pub static NATIVE: Native = Native {
    program: OnceLock::new(),
    modules: LazyLock::new(RwLock::default),
    calling: RwLock::new(()),
    is_outdated: AtomicBool::new(false),
    has_leftovers: AtomicBool::new(false),
};

pub struct Native {
    /// The program of a `run`, which the main thread waits for.
    pub program: OnceLock<RunProgram>,
    modules: LazyLock<RwLock<Arc<DeployedLibraries>>>,
    /// Shared by the calls that are under way.
    calling: RwLock<()>,
    /// Whether the last deployment takes effect only with a restart.
    is_outdated: AtomicBool,
    /// Whether a rejected deployment's variables and files are in place, until a restart.
    has_leftovers: AtomicBool,
}

pub struct RunProgram {
    pub module: &'static DeployedLibrary,
    pub arguments: Vec<String>,
}

impl Lifecycle for Native {
    /// A library is loaded only by the first call, so that one which crashes on loading can still
    /// be replaced.
    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        prepare()?;
        clock::start()?;
        process::write_output_by_line();
        donjon_file_observer::observe_data_folder()?;
        for deployment in deployments {
            self.set_up_environment(deployment)?;
            libraries::provide(deployment)?;
            self.add(&DeployedLibrary::all_of(deployment)?);
            self.discard(deployment.id);
        }
        Ok(())
    }

    /// As much as C code expects. Under SGX all of it counts against the memory limit.
    fn stack_size(&self) -> usize {
        if shares_the_cores_process() { 2 << 20 } else { 8 << 20 }
    }

    fn stop(&self) -> bool {
        std::mem::forget(self.calling.try_write_for(LAST_CALLS));
        false
    }

    fn terminate(&self, status: i32) -> ! {
        process::terminate(status)
    }
}

impl Unpacker for Native {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        workspace::unpack(id, parts)
    }

    fn discard(&self, id: u64) {
        workspace::discard(id);
    }
}

impl CodeLoader for Native {
    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        self.is_outdated.store(libraries::would_replace(deployment), Relaxed);
        if self.wants_restart() {
            return Ok(());
        }
        let (before, new) = (self.modules.read().clone(), DeployedLibrary::all_of(deployment)?);
        let had_leftovers = self.has_leftovers.load(Relaxed);
        if before.is_empty() {
            // The constructors of the first library may look for what is given with it.
            self.has_leftovers.store(true, Relaxed);
            self.set_up_environment(deployment)?;
        }
        let provided = libraries::provide(deployment)?;
        if let Err(fault) = new.iter().try_for_each(|module| module.library().map(drop)) {
            if !new.iter().any(|module| module.is_loaded()) {
                provided.withdraw();
            }
            new.iter().for_each(|module| module.remove_file());
            return Err(fault);
        }
        if had_leftovers {
            self.is_outdated.store(true, Relaxed);
        } else if before.is_empty() {
            self.has_leftovers.store(false, Relaxed);
            self.add(&new);
        } else if before.shares_a_name_with(&new) || !deployment.contents.variables.is_empty() {
            // Code that has run cannot be taken out, nor can its variables be changed safely.
            self.is_outdated.store(true, Relaxed);
        } else {
            self.set_up_environment(deployment)?;
            self.add(&new);
        }
        Ok(())
    }

    fn wants_restart(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }
}

impl ProgramRunner for Native {
    fn run(&self, program: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        if arguments.iter().any(|argument| argument.contains('\0')) {
            return Err(Fault::failed("an argument holds a zero byte"));
        }
        prepare()?;
        if shares_the_cores_process() {
            input::check_its_end();
        }
        self.set_up_environment(program)?;
        libraries::provide(program)?;
        let [module] = DeployedLibrary::all_of(program)?[..] else {
            return Err(Fault::failed("a run takes one library"));
        };
        let arguments = [std::slice::from_ref(&module.name), arguments].concat();
        self.program.get_or_init(|| RunProgram { module, arguments });
        Ok(())
    }
}

impl CallHandler for Native {
    fn call(&self, call: Invocation, responder: Responder) {
        let _under_way = self.calling.read();
        responder.respond(self.invoke(&call.function, call.arguments));
    }
}

impl Native {
    fn invoke(&self, name: &str, arguments: Vec<Value>) -> Result<Value, Fault> {
        let modules = self.modules.read().clone();
        let function = modules.find(name)?;
        let result = {
            let _one_at_a_time = function.serial_lock.map(Mutex::lock);
            let _timed = clock::time();
            call::invoke(function.entry, arguments)
        };
        donjon_file_observer::seal_changes().and(result)
    }

    fn add(&self, new: &[&'static DeployedLibrary]) {
        let mut modules = self.modules.write();
        *modules = modules.with(new).into();
    }

    /// Puts a deployment's files and variables in place. A deployment with variables must come
    /// before any library has run.
    fn set_up_environment(&self, deployment: &Deployment) -> Result<(), Fault> {
        process::set_variables(&workspace::variables(deployment.id));
        workspace::publish(deployment.id)
    }
}

/// What must be in place before any library runs.
fn prepare() -> Result<(), Fault> {
    std::env::set_current_dir(folder::PATH).map_err(Fault::host)?;
    process::take_over();
    crash::watch()
}
