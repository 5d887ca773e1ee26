use donjon_elf_deps::Interpreter;
use proptest::prelude::*;

use crate::support::{damage, seeded};

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_interpreter_is_found_however_it_is_named(
        way in "[ \t]{0,2}(/bin/|/opt/a/|/usr/bin/env[ \t]{1,2}(-S )?(A=b )?)",
        name in "[a-d][a-z0-9.]{0,8}",
        rest in "( -e)?(\n.*)?",
    ) {
        let interpreter = Interpreter::of(format!("#!{way}{name}{rest}").as_bytes());
        prop_assert_eq!(interpreter.map(|it| it.name), Some(name));
    }

    /// The name is looked up in folders of the owner's, and what is found becomes public.
    #[test]
    fn a_name_never_leads_out_of_a_folder(damage in damage()) {
        if let Some(it) = Interpreter::of(&damage.to(b"#!/usr/bin/env ../a/..b\necho\n")) {
            prop_assert!(!it.name.contains('/') && it.name != "..", "{it:?}");
        }
    }
}
