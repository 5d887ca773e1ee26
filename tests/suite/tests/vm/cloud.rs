//! A host that has no launcher, and starts QEMU as it pleases.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use donjon_tests::{Machine, Outcome, Process, eventually, free_port};

const STATE_SIZE: u64 = 256 << 20;

pub struct Cloud {
    /// QEMU and its TPM.
    running: Option<[Process; 2]>,
    machine: Machine,
    sessions: u16,
    /// Leads to the same port of the guest.
    pub service: u16,
}

impl Default for Cloud {
    fn default() -> Self {
        let machine = Machine::default();
        File::create(machine.path("state")).unwrap().set_len(STATE_SIZE).unwrap();
        let mut setup = Command::new("swtpm_setup");
        setup.args(["--tpm2", "--pcr-banks", "sha384", "--config", "/dev/null", "--tpmstate"]);
        Outcome::of(setup.arg(machine.path("")), b"").ok();
        Self { running: None, machine, sessions: free_port(), service: free_port() }
    }
}

impl Cloud {
    pub fn path(&self, name: &str) -> String {
        self.machine.path(name)
    }

    /// As a power cut does.
    pub fn switch_off(&mut self) {
        self.running = None;
    }

    pub fn boot_from(&mut self, disk: &str) {
        let drive = format!("file={disk},format=raw,if=none,id=boot");
        self.boot(&["-drive", &drive, "-device", "virtio-blk-pci,drive=boot,bootindex=0"]);
    }

    /// The file `state` is a disk of the VM's, if it exists.
    pub fn boot(&mut self, arguments: &[&str]) {
        self.switch_off();
        let _ = fs::remove_file(self.path("tpm"));
        // It listens before either program starts, so QEMU need not wait for the TPM.
        let socket = OwnedFd::from(UnixListener::bind(self.path("tpm")).unwrap());
        let mut tpm = Command::new("swtpm");
        tpm.args(["socket", "--tpm2", "--tpmstate", "dir=.", "--ctrl", "type=unixio,fd=0"]);
        let tpm = Process::spawn(tpm.current_dir(self.path("")).stdin(socket));

        let Self { sessions, service, .. } = *self;
        let machine = format!(
            "-machine q35 -accel tcg -cpu max -m 2G -bios /usr/share/ovmf/OVMF.fd -nodefaults \
             -display none -no-reboot -serial file:serial -chardev socket,id=tpm,path=tpm \
             -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm \
             -device virtio-net-pci,netdev=net,romfile= -netdev user,id=net,\
             hostfwd=tcp:127.0.0.1:{sessions}-:7400,hostfwd=tcp:127.0.0.1:{service}-:{service} \
             -chardev socket,id=frames,path=frames,server=on,wait=off \
             -object filter-redirector,id=injector,netdev=net,queue=tx,indev=frames"
        );
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(machine.split(' ')).args(arguments);
        if fs::exists(self.path("state")).unwrap() {
            qemu.args(["-drive", "file=state,format=raw,if=virtio"]);
        }
        self.running = Some([Process::spawn(qemu.current_dir(self.path(""))), tpm]);
        eventually("QEMU listens", || TcpStream::connect(("127.0.0.1", sessions)).ok());
    }

    /// The guest's network card receives them, in this order.
    pub fn inject(&self, frames: impl IntoIterator<Item = Vec<u8>>) {
        let mut card = UnixStream::connect(self.path("frames")).unwrap();
        for frame in frames {
            card.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).unwrap();
        }
    }

    pub fn serial_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("serial")).unwrap()).into()
    }

    /// The first answer of a guest that may still be booting. Until then QEMU hangs up.
    pub fn connect(&self, owner: &Machine, name: &str, options: &str) -> Outcome {
        let line = format!("connect {name} 127.0.0.1:{} {options}", self.sessions);
        eventually("the guest answers", || {
            Some(owner.line(&line)).filter(|it| !it.stderr.contains("the host did not answer"))
        })
    }

    /// The option that has an owner trust this cloud's TPM, which the first refusal names.
    pub fn trust(&self, owner: &Machine, name: &str) -> String {
        let refusal = self.connect(owner, name, "").fails(3, "a host that is not trusted");
        let key = refusal.stderr.split_whitespace().find(|it| it.starts_with("ed25519:"));
        format!("--trust-simulated {}", key.unwrap())
    }
}
