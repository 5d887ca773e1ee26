//! The functions that close and copy descriptors, which decide whose writes are followed.

use std::ffi::{c_int, c_void};

use libc::FILE;

use crate::observer::{is_watched, observe_descriptors};

fn closed(descriptor: c_int, close: impl FnOnce() -> c_int) -> c_int {
    if !is_watched(descriptor) {
        return close();
    }
    observe_descriptors(|observer| {
        let result = close();
        observer.forget(descriptor);
        result
    })
}

stand_in!(fn close(file: c_int) -> c_int => |real| closed(file, || real(file)));
stand_in!(fn fclose(stream: *mut FILE) -> c_int => |real| closed(libc::fileno(stream), || real(stream)));

fn duplicated(original: c_int, replaced: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    if !is_watched(original) && !is_watched(replaced) {
        return duplicate();
    }
    observe_descriptors(|observer| {
        let (copy, file) = (duplicate(), observer.file(original).cloned());
        if copy >= 0 {
            observer.forget(copy);
            file.into_iter().for_each(|file| observer.watch(copy, file));
        }
        copy
    })
}

stand_in!(fn dup(file: c_int) -> c_int => |real| duplicated(file, -1, || real(file)));
stand_in!(fn dup2(file: c_int, to: c_int) -> c_int => |real| duplicated(file, to, || real(file, to)));

stand_in! {
    fn dup3(file: c_int, to: c_int, flags: c_int) -> c_int
    => |real| duplicated(file, to, || real(file, to, flags))
}

// Variadic, as `open` is.
stand_in! {
    fn fcntl | fcntl64(file: c_int, command: c_int, argument: *mut c_void) -> c_int => |real| {
        let act = || real(file, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(file, -1, act),
            _ => act(),
        }
    }
}
