//! The flags that a node under Gramine cannot have, and why.

const NO_PROGRAMS: &str = "no program can be started";
const NO_TERMINAL: &str = "the node stays in the foreground, without a terminal";
const ONE_EMULATOR: &str = "the runtime holds only the default emulator";
pub const NO_DISTRIBUTION: &str = "a node has no distribution but that of its Donjon cluster";

/// Why a flag is left out. `None` if the flag works.
pub fn reason(flag: &str) -> Option<&'static str> {
    Some(match flag {
        "-heart" => "no program can be started; a named enclave restarts when its node ends",
        "-epmd" | "-make" | "-man" => NO_PROGRAMS,
        "-detached" | "-remsh" => NO_TERMINAL,
        "-emu_flavor" | "-emu_type" => ONE_EMULATOR,
        "-dist_listen" | "-epmd_module" | "-erl_epmd_port" | "-proto_dist"
        | "-ssl_dist_optfile" | "-start_epmd" => NO_DISTRIBUTION,
        "+IOs" => "Gramine has no timerfd, so schedulers cannot poll",
        "+Mlpm" => "Gramine cannot lock memory",
        // The value of these two may be joined to them.
        _ if flag.starts_with("+sbt") || flag.starts_with("+stbt") => {
            "schedulers cannot be bound to processors"
        }
        _ => return None,
    })
}

/// Whether a flag that is left out asks only for what the node gets anyway.
pub fn changes_nothing(flag: &str, values: &[String]) -> bool {
    matches!(
        format!("{flag}{}", values.concat()).as_str(),
        "-dist_listenfalse"
            | "-start_epmdfalse"
            | "-emu_flavorjit"
            | "+IOsfalse"
            | "+Mlpmno"
            | "+sbtu"
            | "+stbtu"
    )
}
