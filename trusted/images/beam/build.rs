fn main() {
    // `init:restart` unloads every NIF, and this library's threads go on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
