//! The libraries that travel with a module, and files that are no module.

use std::fs;

use crate::Rig;

const ASKING: &str = "#include <donjon_module.h>
    int outer(void);
    DONJON_FUNCTION(ask) { return donjon_return_int(call, outer() + OWN); }";

/// `ask.so` needs `libouter.so`, which has no SONAME and needs `libinner.so.1`.
fn build(rig: &Rig, own: u32, inner: u32) {
    rig.file("ask.c", ASKING);
    rig.shell(&format!(
        "mkdir -p deps
         echo 'int inner(void) {{ return {inner}; }}' |
             cc $MODULE -x c - -Wl,-soname,libinner.so.1 -o deps/libinner.so.1
         echo 'int inner(void); int outer(void) {{ return inner(); }}' |
             cc $MODULE -x c - -Ldeps -l:libinner.so.1 -o deps/libouter.so
         cc $MODULE -DOWN={own} ask.c -Ldeps -louter -Wl,-rpath,'$ORIGIN/deps' -o ask.so"
    ))
    .ok();
}

#[test]
fn dependencies_travel_and_a_new_deploy_replaces_them() {
    let rig = Rig::probing();
    for (own, inner, sum) in [(1, 10, "11"), (2, 10, "12"), (2, 20, "22")] {
        build(&rig, own, inner);
        rig.line("deploy app ask.so").ok();
        assert_eq!(rig.line("call app ask").ok(), sum);
        assert_eq!(rig.line("call app add 2 3").ok(), "5");
    }
    fs::remove_file(rig.path("deps/libinner.so.1")).unwrap();
    rig.line("deploy app ask.so").fails(1, "libouter.so needs libinner.so.1, which is not on");
    rig.line("stop app").ok();
    rig.line("start native --name app").ok();
    assert_eq!(rig.line("call app ask").ok(), "22");

    let bundled = rig.shell("find home/trees -name 'lib*.so*'").ok();
    assert!(bundled.contains("libm.so.6") && !bundled.contains("libouter"), "{bundled}");
}

#[test]
fn a_file_that_cannot_be_loaded_is_explained_and_changes_nothing() {
    let rig = Rig::probing();
    build(&rig, 1, 10);
    let good = fs::read(rig.path("probe.so")).unwrap();
    let for_machine = |number: u8| [&good[..18], &[number], &good[19..]].concat();
    for (bytes, why) in [
        (for_machine(183), "x86-64: it is for AArch64"),
        (for_machine(243), "it is for RISC-V"),
        (b"\xcf\xfa\xed\xfe\x0c\0\0\x01".to_vec(), "it is for macOS"),
        (good[..good.len() / 2].to_vec(), "damaged or cut short"),
        (ASKING.into(), "not an ELF file"),
        (Vec::new(), "it is empty"),
    ] {
        rig.file("probe.so", bytes);
        rig.line("deploy app probe.so").fails(1, why).fails(1, "probe.so");
    }
    for (command, why) in [
        ("cc $MODULE -DOWN=0 ask.c -o probe.so", "undefined symbol: outer"),
        (
            "cc $MODULE -DOWN=0 ask.c deps/libouter.so -o probe.so",
            "needs deps/libouter.so by its path",
        ),
        ("cp deps/libinner.so.1 probe.so", "declares no function"),
        ("echo 'int main() {}' | cc -x c - -o probe.so", "not a shared library"),
    ] {
        rig.shell(command).ok();
        rig.line("deploy app probe.so").fails(1, why);
    }
    assert_eq!(rig.line("call app add 2 3").ok(), "5");
}
