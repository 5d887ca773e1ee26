use donjon_launcher::jail::{MissingProtection, missing_protection};

/// Landlock limits ports from version 4, and abstract sockets from 6. Below 1 there is none.
#[test]
fn each_kernel_lacks_only_what_the_enclave_needs() {
    for version in -1..=8 {
        let missing =
            |connects, makes_sockets| missing_protection(version, connects, makes_sockets);
        assert!(missing(false, false).is_none());
        match (version, missing(true, false)) {
            (..4, Some(MissingProtection::Ports)) | (4.., None) => {}
            other => panic!("an enclave that connects: {other:?}"),
        }
        for connects in [false, true] {
            match (version, missing(connects, true)) {
                (..4, Some(MissingProtection::Ports))
                | (4..6, Some(MissingProtection::AbstractSockets))
                | (6.., None) => {}
                other => panic!("under Gramine: {other:?}"),
            }
        }
    }
}
