//! What is lent to C comes back unchanged.

#![allow(unsafe_code)]

#[path = "../../../protocol/tests/support/mod.rs"]
mod support;

use donjon_c_values::{Lent, copy};
use proptest::prelude::*;

proptest! {
    #![proptest_config(support::seeded(500))]

    #[test]
    fn a_view_is_copied_back_to_the_same_value(value in support::value(support::bytes())) {
        let moved = Box::new(Lent::new(value.clone()));
        // SAFETY: the view points into `moved`.
        prop_assert_eq!(unsafe { copy(&moved.view) }, Ok(value));
    }
}
