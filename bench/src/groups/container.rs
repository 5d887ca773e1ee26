//! Container images, in an enclave and under runc.

mod first_deploy;
mod postgres;
mod runc;

use std::path::Path;

use donjon_tests::{Networks, checkout};

use super::Group;
use crate::rig::Rig;

const TOOLS: [&str; 5] = ["pgbench", "psql", "runc", "skopeo", "umoci"];

pub const GROUP: Group = Group {
    name: "container",
    title: "Container images",
    about: "The peer is runc, on the same image as `umoci` unpacks it. It has the host's network, \
            and its database is in a plain folder on the disk that holds the enclave's sealed \
            state.\n\n\
            The same `pgbench` on the host reaches both servers over TCP on the loopback, and \
            shares the machine's cores with them. Both have `fsync` and `synchronous_commit` on. \
            In an enclave each query passes the relay, and each commit the data folder. \
            A start is from `donjon start` or `runc run` until \
            PostgreSQL accepts a client from the host, with a database that was shut down \
            cleanly. Donjon first attests the enclave and waits for the image's health check, \
            and runc does neither.\n\n\
            A first deploy is into a new enclave, beside `umoci unpack` and then `sync`. Both read \
            the same OCI folder with gzip layers: Debian's base, filled up to the unpacked size \
            with incompressible files of 1 MB. The deploy also starts `sleep` in the image, and \
            waits until that has stayed up for two seconds. The target is for the time without \
            those two seconds. The larger image is deployed once. Memory is a process's peak \
            resident size, so it leaves out the kernel's cache of files.",
    measure,
};

fn measure(rig: &Rig) {
    if !donjon_tests::is_root() {
        return println!("  not run, since runc and a private network take root");
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = |tool| std::env::split_paths(&path).any(|folder| folder.join(tool).exists());
    if let Some(tool) = TOOLS.into_iter().find(|it| !is_found(*it)) {
        return println!("  not run, since {tool} is not on PATH");
    }
    let [postgres, debian] = ["postgres", "debian"]
        .map(|name| checkout().join(format!("target/containers/{name}.tar")).display().to_string());
    if ![&postgres, &debian].iter().all(|it| Path::new(it).exists()) {
        return println!("  not run, since there are no images; run scripts/build-images");
    }
    let networks = Networks::default();
    let _inside_network = networks.enter_host();
    postgres::measure(rig, &postgres);
    first_deploy::measure(rig, &debian);
}
