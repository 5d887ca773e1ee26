#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    donjon_fuzz::folder_records::check(input);
});
