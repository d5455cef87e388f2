//! The flags of the subcommands that act on storage objects. The comments on them are the help text.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::RunDir;
use crate::storage::objects::Kind;

#[derive(Args)]
pub struct Apply {
    /// A YAML or JSON file, a directory of them, or - for standard input; repeat it for more
    #[arg(long, short, value_name = "FILE", required = true)]
    pub filename: Vec<PathBuf>,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Delete {
    /// What to delete
    #[arg(ignore_case = true)]
    pub kind: StorageKind,
    /// Their names; NAMESPACE/NAME outside the default namespace
    #[arg(value_name = "NAME", required = true)]
    pub names: Vec<String>,
    /// Delete a class, CSIDriver or secret that others refer to, or forget a claim or volume whose driver does not answer
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StorageKind {
    #[value(aliases = ["pvcs", "persistentvolumeclaim", "persistentvolumeclaims"])]
    Pvc,
    #[value(aliases = ["pvs", "persistentvolume", "persistentvolumes"])]
    Pv,
    #[value(aliases = ["storageclass", "storageclasses"])]
    Sc,
    #[value(alias = "csidrivers")]
    Csidriver,
    #[value(alias = "secrets")]
    Secret,
}

impl From<StorageKind> for Kind {
    fn from(kind: StorageKind) -> Self {
        match kind {
            StorageKind::Pvc => Self::Claim,
            StorageKind::Pv => Self::Volume,
            StorageKind::Sc => Self::Class,
            StorageKind::Csidriver => Self::Driver,
            StorageKind::Secret => Self::Secret,
        }
    }
}
