//! Hardware evidence, through Linux's configfs-tsm.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use donjon_protocol::evidence::{Evidence, ReportData};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::attribute;

/// One entry under `tsm/report`. It has one slot for report data, so it serves one caller at a time.
pub struct TsmReports {
    entry: Mutex<PathBuf>,
}

impl TsmReports {
    /// Makes the entry. Fails unless the kernel's driver is `provider`.
    pub fn open(entry: &Path, provider: &str) -> io::Result<Self> {
        fs::create_dir_all(entry)?;
        match attribute(entry.join("provider")) == provider {
            true => Ok(Self { entry: entry.to_owned().into() }),
            false => Err(Errno::NODEV.into()),
        }
    }

    pub(super) fn report(&self, data: &ReportData) -> io::Result<Vec<u8>> {
        Self::report_of(&self.entry.lock(), data)
    }

    /// A TDX quote, or an SEV-SNP report with any certificates that the host has added.
    pub fn evidence(&self, data: &ReportData) -> io::Result<Evidence> {
        let entry = self.entry.lock();
        let mut quote = Self::report_of(&entry, data)?;
        quote.extend(fs::read(entry.join("auxblob")).unwrap_or_default());
        Ok(Evidence::Quote(quote.into()))
    }

    /// The kernel takes the data when the file is closed, and reports no error then. Only the
    /// generation shows that it took this write, and no other.
    fn report_of(entry: &Path, data: &ReportData) -> io::Result<Vec<u8>> {
        let generation = || attribute(entry.join("generation")).parse::<u64>().or(Err(Errno::IO));
        let before = generation()?;
        File::options().write(true).open(entry.join("inblob"))?.write_all(data)?;
        let report = fs::read(entry.join("outblob"))?;
        match generation()? {
            after if after != before.wrapping_add(1) => Err(Errno::STALE.into()),
            _ if report.is_empty() => Err(Errno::NODATA.into()),
            _ => Ok(report),
        }
    }
}
