//! Maps a program and jumps to it, as the kernel's `execve` would.
//!
//! It runs inside the finished sandbox, so a malformed file can do nothing that the program itself
//! could not.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ptr;

use elf::endian::LittleEndian;
use elf::segment::ProgramHeader;
use elf::{ElfStream, abi};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

const PAGE: u64 = 4096;
/// What a program is told of the machine and the process, passed on unchanged.
const INHERITED: [u64; 12] = [
    libc::AT_PAGESZ,
    libc::AT_CLKTCK,
    libc::AT_HWCAP2,
    libc::AT_PLATFORM,
    libc::AT_RANDOM,
    libc::AT_SYSINFO_EHDR,
    libc::AT_MINSIGSTKSZ,
    libc::AT_UID,
    libc::AT_EUID,
    libc::AT_GID,
    libc::AT_EGID,
    libc::AT_SECURE,
];

/// The new program's first stack frame. Its stack grows down from here, over frames that are dead.
#[repr(align(16))]
struct Frame([u64; 256]);

pub fn run(arguments: &[String], variables: &[(String, String)]) -> io::Result<Infallible> {
    let file = File::open(arguments.first().ok_or(io::ErrorKind::InvalidInput)?)?;
    let elf = ElfStream::<LittleEndian, _>::open_stream(&file).map_err(io::Error::other)?;
    let (header, mut segments) = (elf.ehdr, elf.segments().clone());
    segments.retain(|segment| segment.p_type == abi::PT_LOAD);
    let base = map(&file, &segments, header.e_type == abi::ET_EXEC)?;
    drop(elf);
    drop(file);

    let text = |text: String| Ok(CString::new(text)?.into_raw() as u64);
    let mut words = vec![arguments.len() as u64];
    words.extend(arguments.iter().cloned().map(text).collect::<io::Result<Vec<_>>>()?);
    words.push(0);
    let variables = variables.iter().map(|(name, value)| text(format!("{name}={value}")));
    words.extend(variables.collect::<io::Result<Vec<_>>>()?);
    words.push(0);
    let entry = base + header.e_entry;
    let start = segments.first().map_or(0, |first| first.p_vaddr - first.p_offset);
    words.extend([
        libc::AT_PHDR,
        base + start + header.e_phoff,
        libc::AT_PHNUM,
        header.e_phnum.into(),
    ]);
    words.extend([libc::AT_PHENT, header.e_phentsize.into(), libc::AT_ENTRY, entry]);
    words.extend([libc::AT_EXECFN, words[1]]);
    // SAFETY: it only reads the process's own auxiliary vector.
    words.extend(INHERITED.into_iter().flat_map(|key| [key, unsafe { libc::getauxval(key) }]));
    words.extend([libc::AT_NULL, 0]);

    let mut frame = Frame([0; _]);
    frame
        .0
        .get_mut(..words.len())
        .ok_or(io::ErrorKind::ArgumentListTooLong)?
        .copy_from_slice(&words);
    // SAFETY: this is the entry that the x86-64 ABI describes, and none of our code runs after it.
    unsafe {
        std::arch::asm!(
            "mov rsp, rdi", "xor edx, edx", "xor ebp, ebp", "jmp rax",
            in("rdi") &raw mut frame, in("rax") entry, options(noreturn),
        )
    }
}

/// Gives what was added to the file's addresses.
fn map(file: &File, segments: &[ProgramHeader], fixed: bool) -> io::Result<u64> {
    let low = segments.iter().map(|it| it.p_vaddr / PAGE * PAGE).min().unwrap_or(0);
    let high = segments.iter().map(|it| it.p_vaddr.saturating_add(it.p_memsz)).max().unwrap_or(0);
    let (wanted, placing) = match fixed {
        true => (low as *mut _, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE),
        false => (ptr::null_mut(), MapFlags::PRIVATE),
    };
    let writable = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the first mapping is new, and all else is done within it.
    unsafe {
        let base =
            mm::mmap_anonymous(wanted, (high - low) as usize, writable, placing)? as u64 - low;
        for segment in segments {
            let lead = segment.p_vaddr % PAGE;
            if segment.p_filesz > segment.p_memsz || segment.p_offset % PAGE != lead {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let start = (base + segment.p_vaddr - lead) as *mut std::ffi::c_void;
            let from_file = (lead + segment.p_filesz) as usize;
            if segment.p_filesz > 0 {
                let over = MapFlags::PRIVATE | MapFlags::FIXED;
                mm::mmap(start, from_file, writable, over, file, segment.p_offset - lead)?;
                if segment.p_memsz > segment.p_filesz {
                    let rest_of_page = from_file.next_multiple_of(PAGE as usize) - from_file;
                    start.cast::<u8>().add(from_file).write_bytes(0, rest_of_page);
                }
            }
            let mut protection = MprotectFlags::READ;
            protection.set(MprotectFlags::WRITE, segment.p_flags & abi::PF_W != 0);
            protection.set(MprotectFlags::EXEC, segment.p_flags & abi::PF_X != 0);
            mm::mprotect(start, (lead + segment.p_memsz) as usize, protection)?;
        }
        Ok(base)
    }
}
