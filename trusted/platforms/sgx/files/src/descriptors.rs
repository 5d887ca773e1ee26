//! The functions that close and copy descriptors, and so change which descriptors are watched.

use std::ffi::{c_int, c_void};

use donjon_c_library::stand_in;
use libc::FILE;

use crate::observer::{is_watched, observe_anyway};
use crate::{checked, returned};

fn closed(descriptor: c_int, close: impl FnOnce() -> c_int) -> c_int {
    if !is_watched(descriptor) {
        return close();
    }
    returned(observe_anyway(|observer| {
        let result = checked(close());
        observer.forget(descriptor);
        result
    }))
}

stand_in! {
    fn close(file: c_int) -> c_int => |real| {
        // SAFETY: the caller of `close` owns the descriptor, and `closed` closes it only once.
        closed(file, || unsafe { real(file) })
    }
}

stand_in! {
    fn fclose(stream: *mut FILE) -> c_int => |real| {
        // SAFETY: the caller of `fclose` passes an open stream.
        let file = unsafe { libc::fileno(stream) };
        // SAFETY: the caller gives the stream up, and `closed` closes it only once.
        closed(file, || unsafe { real(stream) })
    }
}

fn duplicated(original: c_int, replaced: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    if !is_watched(original) && !is_watched(replaced) {
        return duplicate();
    }
    returned(observe_anyway(|observer| {
        let copy = checked(duplicate())?;
        match observer.file(original) {
            Some(file) => observer.watch(copy, file),
            None => observer.forget(copy),
        }
        Ok(copy)
    }))
}

stand_in! {
    fn dup(file: c_int) -> c_int => |real| {
        // SAFETY: `dup` takes no pointer, and closes nothing.
        duplicated(file, -1, || unsafe { real(file) })
    }
}

stand_in! {
    fn dup2(file: c_int, to: c_int) -> c_int => |real| {
        // SAFETY: this closes `to`, which the caller of `dup2` has asked for.
        duplicated(file, to, || unsafe { real(file, to) })
    }
}

stand_in! {
    fn dup3(file: c_int, to: c_int, flags: c_int) -> c_int => |real| {
        // SAFETY: this closes `to`, which the caller of `dup3` has asked for.
        duplicated(file, to, || unsafe { real(file, to, flags) })
    }
}

// Variadic, as `open` is.
stand_in! {
    fn fcntl | fcntl64(file: c_int, command: c_int, argument: *mut c_void) -> c_int => |real| {
        // SAFETY: the caller of `fcntl` passes the argument that its command needs.
        let act = || unsafe { real(file, command, argument) };
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(file, -1, act),
            libc::F_SETFL if is_watched(file) => returned(observe_anyway(|observer| {
                let append = argument.addr() as c_int & libc::O_APPEND;
                let result = checked(act())?;
                observer.amend(file, |it| it.flags = it.flags & !libc::O_APPEND | append);
                Ok(result)
            })),
            _ => act(),
        }
    }
}
