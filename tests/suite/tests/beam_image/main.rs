//! The stock BEAM in an enclave, as its owner sees it through the `donjon` command.

/// Makes two tests of each function that takes an `&Otp`. A name may be followed by `needs(…)`.
macro_rules! on_both_otps {
    ($($test:ident $(needs($($need:ident),+))?),+ $(,)?) => {
        mod debian {
            $($(#[donjon_test_needs::needs($($need),+)])?
            #[test]
            fn $test() {
                super::$test(&crate::otp::Otp::debian());
            })+
        }
        mod newest {
            $(#[donjon_test_needs::needs($($($need,)+)? newest_otp)]
            #[test]
            fn $test() {
                super::$test(&crate::otp::Otp::newest());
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
