//! Limits hold for all of a workload's processes together, with a cgroup and without one.

use std::fs;
use std::path::PathBuf;

use donjon_protocol::control::Notice;
use donjon_protocol::identity::Limits;
use donjon_test_needs::needs;
use donjon_tests::{eventually, is_alive};
use libc::*;

use crate::rig::{Host, MEMORY, Puppet, Rig};

const MAX_TASKS: usize = 2048;

fn allocation(bytes: u64) -> String {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    format!("call {SYS_mmap} 0 {bytes} {} {flags} -1 0", PROT_READ | PROT_WRITE)
}

fn meminfo(process: &Puppet, name: &str) -> u64 {
    let text = process.read("/proc/meminfo");
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[track_caller]
fn assert_exceeds_memory(rig: &Rig) {
    let notice = rig.notice();
    assert!(
        matches!(&notice, Notice::Exceeded(it) if it.to_string().contains("64M")),
        "{notice:?}"
    );
}

#[needs(root)]
#[test]
fn memory_is_summed_over_children_and_only_they_are_killed() {
    for host in Host::all() {
        let rig = Rig::on(host, Limits::default());
        assert_eq!(meminfo(&rig.init, "MemTotal:"), MEMORY);
        let children = [(); 3].map(|()| rig.init.child());
        let pids = children.each_ref().map(|(_, id)| rig.host_pid(*id));
        for (child, _) in &children[..2] {
            assert!(child.obey(&allocation(24 << 20), None) > 0);
        }
        let available = || meminfo(&rig.init, "MemAvailable:");
        eventually("meminfo follows", || (available() < MEMORY - (48 << 20)).then_some(()));

        children[2].0.tell(&allocation(24 << 20), None);
        assert_exceeds_memory(&rig);
        eventually("the children die", || (!pids.into_iter().any(is_alive)).then_some(()));
        eventually("meminfo follows", || (available() > MEMORY / 2).then_some(()));
        assert!(rig.core.call(SYS_getpid, "") > 0);
    }
}

#[test]
fn pages_that_children_share_count_once() {
    let rig = Rig::default();
    let (child, _) = rig.init.child();
    let processes = Rig::processes_beside(rig.host_pid(1));
    child.obey(&allocation(40 << 20), None);
    child.obey("multiply 2", None);
    eventually("five processes have the pages", || (processes() == 6).then_some(()));
    // A later measurement shows, so one has been made with all of them.
    child.obey(&allocation(12 << 20), None);
    let is_measured = || (1..MEMORY - (52 << 20)).contains(&meminfo(&child, "MemAvailable:"));
    eventually("meminfo follows", || is_measured().then_some(()));
    assert_eq!(processes(), 6);
}

#[test]
fn memory_is_counted_after_the_first_thread_has_left() {
    let rig = Rig::default();
    let (child, id) = rig.init.child();
    let thread = child.thread();
    child.tell(&format!("call {SYS_exit} 0"), None);
    let status = || rig.init.read(&format!("/proc/{id}/status"));
    eventually("the first thread leaves", || status().contains("zombie").then_some(()));
    thread.tell(&allocation(MEMORY), None);
    assert_exceeds_memory(&rig);
}

#[test]
fn shared_segments_count_though_nothing_has_them_attached() {
    let rig = Rig::default();
    let size = 24 << 20;
    for _ in 0..3 {
        let segment = rig.init.call(SYS_shmget, format!("{IPC_PRIVATE} {size} 0600"));
        let address = rig.init.call(SYS_shmat, format!("{segment} 0 0"));
        assert_eq!(
            rig.init.call(SYS_madvise, format!("{address} {size} {MADV_POPULATE_WRITE}")),
            0
        );
        assert_eq!(rig.init.call(SYS_shmdt, address), 0);
    }
    assert_exceeds_memory(&rig);
}

#[test]
fn an_init_that_is_past_the_limit_ends_the_enclave() {
    let rig = Rig::default();
    let (init, core) = (rig.host_pid(1), rig.core_pid());
    rig.init.tell(&allocation(MEMORY + (8 << 20)), None);
    assert_exceeds_memory(&rig);
    eventually("both end", || (!is_alive(init) && !is_alive(core)).then_some(()));
}

#[needs(root)]
#[test]
fn a_fork_bomb_is_contained_and_logged() {
    for host in Host::all() {
        let rig = Rig::on(host, Limits { memory: 1 << 30, ..Limits::default() });
        let processes = Rig::processes_beside(rig.host_pid(1));
        // It would stop by itself at twice the limit.
        rig.init.obey("multiply 12", None);
        match rig.notice() {
            Notice::Refused(line) => assert!(line.contains("limit of 2048 processes"), "{line}"),
            Notice::Exceeded(fault) => {
                assert_eq!(host, Host::RootWithoutCgroup);
                assert!(fault.to_string().contains("limit of 2048 processes"), "{fault}");
            }
            other => panic!("{other:?}"),
        }
        if host == Host::RootWithoutCgroup {
            eventually("the bomb is killed", || (processes() < MAX_TASKS).then_some(()));
        } else {
            assert!(processes() <= MAX_TASKS);
            assert_eq!(rig.init.obey("multiply 0", None), -EAGAIN as i64);
        }
    }
}

#[needs(root, two_processors)]
#[test]
fn cpus_sets_how_many_processors_a_child_has() {
    for host in Host::all() {
        let rig = Rig::on(host, Limits { cpus: Some(1), ..Limits::default() });
        let (child, _) = rig.init.child();
        child.call(SYS_sched_getaffinity, "0 1024 @");
        assert_eq!(child.buffer().iter().map(|it| it.count_ones()).sum::<u32>(), 1);
        // The text serves as a mask with the first two processors in it.
        if child.call(SYS_sched_setaffinity, "0 1 o") == 0 {
            let files = cgroups(&rig)
                .into_iter()
                .flat_map(|it| [it.join("cpu.max"), it.join("cpu.cfs_quota_us")]);
            let quotas: String = files.flat_map(fs::read_to_string).collect();
            assert!(quotas.starts_with("100000"), "{host:?} has no quota: {quotas}");
        }
    }
}

fn cgroups(rig: &Rig) -> Vec<PathBuf> {
    let membership = fs::read_to_string(format!("/proc/{}/cgroup", rig.host_pid(1))).unwrap();
    let own = membership.lines().filter(|line| line.contains("/donjon-sandbox-"));
    let folder = |line: &str| {
        format!("/sys/fs/cgroup/{}", line.split_once(':').unwrap().1.replacen(':', "", 1))
    };
    own.map(folder).map(PathBuf::from).collect()
}

#[test]
fn nothing_is_left_whichever_process_is_killed() {
    for victim in [
        |rig: &Rig| rig.launcher.pid(),
        Rig::keeper_pid,
        Rig::core_pid,
        |rig: &Rig| rig.host_pid(1),
    ] {
        let rig = Rig::default();
        let (folders, (_child, id)) = (cgroups(&rig), rig.init.child());
        // Where the host delegates no cgroup, there are only the processes to check.
        assert!(folders.iter().all(|folder| folder.exists()), "{folders:?}");
        let processes = [rig.host_pid(id), rig.keeper_pid(), rig.core_pid()];
        donjon_tests::kill(victim(&rig));
        eventually("all processes end", || (!processes.into_iter().any(is_alive)).then_some(()));
        eventually("the cgroup goes", || folders.iter().all(|it| !it.exists()).then_some(()));
    }
}
