//! libdonjon as it is installed, from C and C++ under AddressSanitizer.

use crate::Rig;

/// Some kernels randomise addresses more widely than an older sanitizer can bear, unless the
/// program itself is at a fixed one.
const SANITIZED: &str = "-g -no-pie -Wall -Wextra -Werror -fsanitize=address,undefined \
    -fno-sanitize-recover=all $(pkg-config --cflags --libs donjon)";

#[test]
fn the_c_and_cxx_interfaces_work_and_are_clean() {
    let rig = Rig::default();
    rig.shell(&format!(
        "$TOP/client/c/install prefix $LIBDONJON
         cc $MODULE $CODE/probe.c -o probe.so
         cc $CODE/client.c {SANITIZED} -pthread -o client
         c++ $CODE/client.cpp {SANITIZED} -o client++
         openssl genpkey -algorithm RSA -aes256 -pass pass:right -out rsa.pem
         printf secret | openssl pkeyutl -encrypt -inkey rsa.pem -passin pass:right -out ciphertext \
             -pkeyopt rsa_padding_mode:oaep -pkeyopt rsa_oaep_md:sha256"
    ))
    .ok();
    rig.line("start native --name app").ok();
    rig.line("start keys --name keys").ok();
    rig.line("grant app adder --allow call:add --out token").ok();
    rig.line("attest app --out evidence").ok();
    let measurement = &rig.line("verify evidence --json").json()["measurement"];
    rig.file("right.toml", format!("\u{feff}measurements = [{measurement}]\r\n"));
    rig.file("wrong.toml", format!("measurements = [\"{}\"]", "ab".repeat(32)));

    rig.shell(r#"./client right.toml wrong.toml "$(cat token)""#).ok();
    rig.line("verify receipt --code probe.so --function add --arg 2 --arg 3").ok();
    rig.shell("printf message | openssl dgst -sha256 -verify public.der -signature signature").ok();
    assert_eq!(rig.shell("cat plaintext").ok(), "secret");
    rig.shell("./client++").ok();
    rig.shell("./client").fails(1, "heap-use-after-free");
}
