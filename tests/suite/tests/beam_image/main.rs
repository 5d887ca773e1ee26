//! The stock BEAM in an enclave, as its owner sees it through the `donjon` command.

/// Makes two tests of each function that takes an `&Otp`.
macro_rules! on_both_otps {
    ($($test:ident),+ $(,)?) => {
        on_both_otps!(@on debian: $($test)+);
        on_both_otps!(@on newest: $($test)+);
    };
    (@on $otp:ident: $($test:ident)+) => {
        mod $otp {
            $(#[test]
            fn $test() {
                let Some(otp) = crate::otp::Otp::$otp() else { return };
                super::$test(&otp);
            })+
        }
    };
}

mod node;
mod otp;

mod bad_input;
mod commands;
mod demo;
mod interruption;
mod linux;
mod modules;
mod network;
mod packing;
mod programs;
mod releases;
mod values;
