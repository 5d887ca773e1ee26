//! The file of a backup.
