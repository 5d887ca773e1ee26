//! libdonjon as it is installed, from C and C++ under AddressSanitizer.

use crate::Workshop;

/// Some kernels randomise addresses more widely than an older sanitizer can bear, unless the
/// program itself is at a fixed one.
const SANITIZED: &str = "-g -no-pie -Wall -Wextra -Werror -fsanitize=address,undefined \
    -fno-sanitize-recover=all $(pkg-config --cflags --libs donjon)";

#[test]
fn the_c_and_cxx_interfaces_work_and_are_clean() {
    let shop = Workshop::default();
    shop.shell(&format!(
        "$TOP/client/c/install prefix $LIBDONJON
         cc $MODULE $CODE/probe.c -o probe.so
         cc $CODE/client.c {SANITIZED} -pthread -o client
         c++ $CODE/client.cpp {SANITIZED} -o client++
         openssl genpkey -algorithm RSA -aes256 -pass pass:right -out rsa.pem
         printf secret | openssl pkeyutl -encrypt -inkey rsa.pem -passin pass:right -out ciphertext \
             -pkeyopt rsa_padding_mode:oaep -pkeyopt rsa_oaep_md:sha256"
    ))
    .ok();
    shop.line("start native --name app").ok();
    shop.line("start keys --name keys").ok();
    shop.line("grant app adder --allow call:add --out token").ok();
    shop.line("attest app --out evidence").ok();
    let measurement = &shop.line("verify evidence --json").json()["measurement"];
    shop.file("right.toml", format!("\u{feff}measurements = [{measurement}]\r\n"));
    shop.file("wrong.toml", format!("measurements = [\"{}\"]", "ab".repeat(32)));

    shop.shell(r#"./client right.toml wrong.toml "$(cat token)""#).ok();
    shop.line("verify receipt --code probe.so --function add --arg 2 --arg 3").ok();
    shop.shell("printf message | openssl dgst -sha256 -verify public.der -signature signature")
        .ok();
    assert_eq!(shop.shell("cat plaintext").ok(), "secret");
    shop.shell("./client++").ok();
    shop.shell("./client").fails(1, "heap-use-after-free");
}
