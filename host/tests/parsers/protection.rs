use donjon_host::jail::{Missing, missing_protection};

/// Landlock limits ports from version 4, and abstract sockets from 6. Below 1 there is none.
#[test]
fn each_kernel_lacks_only_what_the_enclave_needs() {
    for version in -1..=8 {
        let missing = |connects, gramine| missing_protection(version, connects, gramine);
        assert!(missing(false, false).is_none());
        match (version, missing(true, false)) {
            (..4, Some(Missing::Ports)) | (4.., None) => {}
            other => panic!("an enclave that connects: {other:?}"),
        }
        for connects in [false, true] {
            match (version, missing(connects, true)) {
                (..4, Some(Missing::Ports))
                | (4..6, Some(Missing::AbstractSockets))
                | (6.., None) => {}
                other => panic!("under Gramine: {other:?}"),
            }
        }
    }
}
