//! The firmware, the stub and the kernel from which an owner predicts a VM's measurements.

#[path = "../../host/platforms/vm/tests/vm_boot/made_up.rs"]
mod made_up;

use std::num::NonZeroU16;

use donjon_vm_boot::{BootImage, COMMAND_LINE, Firmware, ImageError, Initrd, Vcpus};

use crate::accepted;

/// The input is tried in each of the three roles.
pub fn check(input: &[u8]) -> Option<()> {
    let (stub, kernel) = (made_up::stub("252"), made_up::kernel());
    [as_firmware(input), as_image(input, &kernel), as_image(&stub, input)]
        .into_iter()
        .flatten()
        .next()
}

fn as_firmware(input: &[u8]) -> Option<()> {
    let firmware = accepted(Firmware::parse(input))?;
    let image =
        BootImage::new(&made_up::stub("252"), &made_up::kernel(), COMMAND_LINE, &Initrd::default());
    let (hashes, vcpus) = (image.unwrap().kernel_hashes(), Vcpus::new(NonZeroU16::MIN, "EPYC-v4")?);
    let snp = firmware.for_snp().and_then(|it| it.launch_digest(&hashes, &vcpus));
    accepted(firmware.mrtd()).and(accepted(snp)).map(drop)
}

/// An image holds its kernel unchanged, and is never taken for a bare stub.
fn as_image(stub: &[u8], kernel: &[u8]) -> Option<()> {
    let image = accepted(BootImage::new(stub, kernel, COMMAND_LINE, &Initrd::default()))?;
    assert!(image.as_bytes().windows(kernel.len()).any(|it| it == kernel));
    let again = BootImage::new(image.as_bytes(), kernel, COMMAND_LINE, &Initrd::default());
    assert!(matches!(again, Err(ImageError::StubIsAnImage | ImageError::NotAStub)));
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![made_up::FirmwarePlan::default().build(), made_up::stub("252.39"), made_up::kernel()]
}
