//! Control groups, where the host delegates them. They make the limits hard ones.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use donjon_protocol::crypto::Nonce;
use donjon_protocol::identity::Limits;
use minicbor::{Decode, Encode};
use rustix::fs::Access;

use super::MAX_TASKS;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
/// In version 2, a group with limited children may have no processes, so the launcher moves here.
const LAUNCHER_GROUP: &str = "launcher";
const PREFIX: &str = "donjon-sandbox-";
/// For the kernel's own memory, such as page tables, pipes and the stacks of threads.
const KERNEL_ALLOWANCE: u64 = 128 << 20;
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// An empty group of this age was left by a keeper that was killed together with its launcher.
const ABANDONED: Duration = Duration::from_secs(60);

/// One group, as a folder for each controller that it has. In version 2 these are the same.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Cgroup {
    #[n(0)]
    is_version_2: bool,
    #[n(1)]
    memory: Option<PathBuf>,
    #[n(2)]
    pids: Option<PathBuf>,
    #[n(3)]
    cpu: Option<PathBuf>,
}

impl Cgroup {
    /// The group below which sandboxes get theirs. Call it first while the launcher has no children,
    /// since they would stay behind in that group.
    pub fn claim() -> &'static Self {
        static PARENT: OnceLock<Cgroup> = OnceLock::new();
        PARENT.get_or_init(|| {
            let own = Self::delegated();
            let unified = own.folders().next().filter(|_| own.is_version_2);
            let is_usable = unified.is_none_or(|folder| own.enable_controllers(folder).is_ok());
            if is_usable { own } else { Self::default() }
        })
    }

    /// Names a group for one sandbox.
    pub fn for_sandbox() -> Self {
        let name = format!("{PREFIX}{}", hex::encode(&Nonce::random().0[..8]));
        Self::claim().filter_map(|_, folder| Some(folder.join(&name)))
    }

    pub fn controllers(&self) -> Vec<&'static str> {
        self.by_controller().map(|(controller, _)| controller).collect()
    }

    fn delegated() -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::of_member(Path::new(MOUNT), &membership).filter_map(|controller, folder| {
            rustix::fs::access(folder, Access::WRITE_OK).ok()?;
            let is_usable = match fs::read_to_string(folder.join("cgroup.controllers")) {
                Ok(offered) => {
                    offered.split_whitespace().any(|it| it == controller) && is_ours(folder)
                }
                Err(_) => folder.join("tasks").exists(),
            };
            is_usable.then(|| folder.into())
        })
    }

    /// `membership` is as in `/proc/self/cgroup`.
    fn of_member(mount: &Path, membership: &str) -> Self {
        let is_version_2 = mount.join("cgroup.controllers").exists();
        let [memory, pids, cpu] = CONTROLLERS.map(|controller| {
            let hierarchy = if is_version_2 { "" } else { controller };
            membership.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                let is_inside = !path.starts_with("..");
                let is_wanted = controllers.split(',').any(|it| it == hierarchy);
                (is_wanted && is_inside).then(|| mount.join(hierarchy).join(path))
            })
        });
        Self { is_version_2, memory, pids, cpu }
    }

    fn enable_controllers(&self, folder: &Path) -> io::Result<()> {
        if !is_root(folder) {
            fs::create_dir_all(folder.join(LAUNCHER_GROUP))?;
            fs::write(folder.join(LAUNCHER_GROUP).join("cgroup.procs"), "0")?;
        }
        let wanted = self.by_controller().map(|(controller, _)| format!("+{controller} "));
        fs::write(folder.join("cgroup.subtree_control"), wanted.collect::<String>())
    }

    /// Makes the group, and gives it with the controllers that took their limits.
    pub fn create(&self, limits: &Limits) -> Self {
        // Beside `--memory` for its processes, the workload has as much for files, and half as much
        // in `/dev/shm`. The group is charged with all of it.
        let memory = (limits.memory / 2).saturating_mul(5).saturating_add(KERNEL_ALLOWANCE);
        let quota = limits.cpus.map(|cpus| u64::from(cpus) * CPU_PERIOD_MICROSECONDS);
        self.filter_map(|controller, folder| {
            let (file, value) = match (controller, self.is_version_2) {
                ("memory", true) => ("memory.max", memory),
                ("memory", false) => ("memory.limit_in_bytes", memory),
                ("pids", _) => ("pids.max", MAX_TASKS),
                (_, true) => ("cpu.max", quota?),
                (_, false) => ("cpu.cfs_quota_us", quota?),
            };
            fs::create_dir_all(folder).ok()?;
            fs::write(folder.join(file), value.to_string()).ok()?;
            if controller == "memory" {
                // No swap. A kernel that does not account for it lacks these files.
                let _ = match self.is_version_2 {
                    true => fs::write(folder.join("memory.swap.max"), "0"),
                    false => {
                        fs::write(folder.join("memory.memsw.limit_in_bytes"), memory.to_string())
                    }
                };
            }
            Some(folder.into())
        })
    }

    /// Moves the calling process into the group. The process must have only one thread.
    pub fn join(&self) -> io::Result<()> {
        // In version 1 only the thread is moved, because to move a whole process the kernel waits
        // for milliseconds on a global lock.
        let file = if self.is_version_2 { "cgroup.procs" } else { "tasks" };
        let mut folders: Vec<_> = self.folders().collect();
        folders.dedup();
        folders.into_iter().try_for_each(|folder| fs::write(folder.join(file), "0"))
    }

    /// Removes it, and any that were abandoned. The kernel keeps a group that has processes.
    pub fn remove(&self) {
        for folder in self.folders() {
            let _ = fs::remove_dir(folder);
            let others = folder.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
            for other in others.filter(|it| it.file_name().to_string_lossy().starts_with(PREFIX)) {
                let made = other.metadata().and_then(|it| it.modified());
                if made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > ABANDONED)) {
                    let _ = fs::remove_dir(other.path());
                }
            }
        }
    }

    pub fn limits_tasks(&self) -> bool {
        self.pids.is_some()
    }

    pub fn limits_cpu(&self) -> bool {
        self.cpu.is_some()
    }

    pub fn refused_forks(&self) -> u64 {
        self.pids.as_ref().and_then(|it| counter(&it.join("pids.events"), "max")).unwrap_or(0)
    }

    pub fn out_of_memory_kills(&self) -> u64 {
        let file = if self.is_version_2 { "memory.events" } else { "memory.oom_control" };
        self.memory.as_ref().and_then(|it| counter(&it.join(file), "oom_kill")).unwrap_or(0)
    }

    fn by_controller(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let all = CONTROLLERS.into_iter().zip([&self.memory, &self.pids, &self.cpu]);
        all.filter_map(|(controller, folder)| Some((controller, folder.as_deref()?)))
    }

    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.by_controller().map(|(_, folder)| folder)
    }

    fn filter_map(&self, change: impl Fn(&str, &Path) -> Option<PathBuf>) -> Self {
        let [memory, pids, cpu] = CONTROLLERS.map(|wanted| {
            change(wanted, self.by_controller().find(|(controller, _)| *controller == wanted)?.1)
        });
        Self { is_version_2: self.is_version_2, memory, pids, cpu }
    }
}

/// The root of version 2 may have both processes and limited children.
fn is_root(folder: &Path) -> bool {
    !folder.join("cgroup.type").exists()
}

/// Whether this process is alone in a group of version 2 that no service manager looks after.
/// systemd marks the groups that it delegates, and the top group of a container is the container's.
fn is_ours(folder: &Path) -> bool {
    let is_marked = rustix::fs::getxattr(folder, "user.delegate", &mut [0; 1]).is_ok();
    let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    let is_alone = members.trim().parse() == Ok(std::process::id());
    is_root(folder) || is_alone && (is_marked || folder == Path::new(MOUNT))
}

fn counter(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_group_is_found_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        let at = |path: &str| Some(mount.path().join(path));
        let membership =
            "3:cpuset:/x\n2:cpu,cpuacct:/a:b\n1:memory:/\n0::/system.slice/d.service\n";
        let found = Cgroup::of_member(mount.path(), membership);
        assert_eq!((found.memory, found.pids, found.cpu), (at("memory"), None, at("cpu/a:b")));

        fs::write(mount.path().join("cgroup.controllers"), "").unwrap();
        assert_eq!(Cgroup::of_member(mount.path(), membership).pids, at("system.slice/d.service"));
        assert_eq!(Cgroup::of_member(mount.path(), "0::/../outside\n").pids, None);
    }
}
