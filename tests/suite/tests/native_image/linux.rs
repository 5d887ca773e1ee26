//! What the C library opens by itself is there for native code on `process`.

use donjon_test_needs::needs;

use crate::Rig;

const PROGRAM: &str = r#"
#include <iconv.h>
#include <netdb.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 1) return system(arguments[1]) != 0;
    time_t start = 0;
    printf("%d ", localtime(&start)->tm_hour);
    printf("%d ", iconv_open("KOI8-R", "UTF-8") != (iconv_t)-1);
    printf("%s ", getservbyname("www", "tcp")->s_name);
    printf("%s %s\n", gethostbyname("localhost")->h_name, getpwuid(getuid())->pw_name);
    return 0;
}
"#;

#[needs(linux)]
#[test]
fn native_code_has_the_system_files_and_only_the_programs_that_are_added() {
    let rig = Rig::default();
    rig.file("system.c", PROGRAM);
    rig.shell("cc $MODULE system.c -o system.so").ok();
    assert_eq!(rig.line("run --env TZ=Asia/Tokyo system.so").ok(), "9 1 http localhost donjon");

    rig.donjon(&["run", "system.so", "echo a"]).fails(1, "");
    assert_eq!(rig.donjon(&["run", "--with", "tac", "system.so", "echo a | tac"]).ok(), "a");
}
