#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    donjon_fuzz::sealed_folder::check(input);
});
