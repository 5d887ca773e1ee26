//! Compiles Lua's unchanged sources, and redirects a few of their calls to the image.

const FLAGS: &[&str] = &[
    // Each instruction keeps a jump of its own to the next, which the CPU predicts better.
    "-fno-crossjumping",
    "-fno-gcse",
    // Functions and jump targets are aligned, so that the speed does not depend on where the linker
    // puts them.
    "-falign-functions=64",
    "-falign-jumps=32",
    "--param=align-threshold=10000",
    "-fno-tree-vectorize",
    "-fno-semantic-interposition",
    "-fno-plt",
    // `print` does not flush each line: see `c/console.rs`.
    r"-Dlua_writeline()=putc('\n',stdout)",
    "-Dexit=donjon_lua_exit",
    "-Dremove=donjon_lua_remove",
    "-Drename=donjon_lua_rename",
];

/// Calls to these from Lua's libraries reach the image's `__wrap_` functions instead.
const WRAPPED: &[&str] =
    &["fopen64", "freopen64", "lua_closethread", "lua_load", "lua_newstate", "lua_resume"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let flags = format!("{} {}", std::env::var("CFLAGS").unwrap_or_default(), FLAGS.join(" "));
    #[allow(unsafe_code)]
    // SAFETY: a build script has one thread.
    unsafe {
        std::env::set_var("CFLAGS", flags)
    };
    let lua = lua_src::Build::new().opt_level("2").debug(false).build(lua_src::Lua54);
    println!("cargo::rustc-link-search=native={}", lua.lib_dir().display());
    // C modules find all of Lua's interface in the program.
    println!("cargo::rustc-link-lib=static:+whole-archive=lua5.4");
    for prefix in ["lua_", "luaL_", "luaopen_"] {
        println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol={prefix}*");
    }
    for function in WRAPPED {
        println!("cargo::rustc-link-arg=-Wl,--wrap={function}");
    }
}
