//! The flags of the subcommands that act on Kubernetes' objects. The comments on them are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::listing::{Target, TargetParser, namespace};
use super::values::duration;
use super::{RunDir, Scope};
use crate::kube::server;
use crate::storage::objects::{Key, Kind};

#[derive(Args)]
pub struct Apply {
    /// A YAML or JSON file, a directory of them, or - for standard input; repeat it for more
    #[arg(long, short, value_name = "FILE", required = true)]
    pub filename: Vec<PathBuf>,
    /// The namespace of the objects that name none
    #[arg(long, short, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// Have the daemon check the files and say what it would do, and change nothing
    #[arg(long, value_name = "WHERE", default_value = "none", default_missing_value = "server")]
    #[arg(num_args = 0..=1, require_equals = true)]
    pub dry_run: DryRun,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Snapshot {
    /// The volume claim; NAMESPACE/NAME outside the default namespace
    #[arg(value_parser = |label: &str| Key::parse(Kind::Claim, label))]
    pub claim: Key,
    /// The name of the snapshot, in the claim's namespace
    pub name: String,
    /// Its VolumeSnapshotClass; the default is that of the claim's driver
    #[arg(long, value_name = "NAME")]
    pub class: Option<String>,
    /// How long to wait for the snapshot to be ready
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DryRun {
    None,
    #[value(alias = "client")]
    Server,
}

#[derive(Args)]
pub struct Delete {
    /// The kind; KIND/NAME chooses one thing
    #[arg(value_name = "KIND", ignore_case = true, value_parser = TargetParser)]
    #[arg(required_unless_present = "filename", conflicts_with = "filename")]
    pub target: Option<Target>,
    /// Their names; NAMESPACE/NAME outside the default namespace
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Delete the objects in this YAML or JSON file, directory of them, or - for standard input; repeat it for more
    #[arg(long, short, value_name = "FILE")]
    pub filename: Vec<PathBuf>,
    #[command(flatten)]
    pub scope: Scope,
    /// Pass over those that do not exist
    #[arg(long)]
    pub ignore_not_found: bool,
    /// Delete a class, CSIDriver or secret that others refer to, or forget a claim, volume or snapshot's content whose driver does not answer
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ObjectKind {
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
    #[value(aliases = ["volumesnapshot", "vs", "snapshot", "snapshots"])]
    Volumesnapshots,
    #[value(aliases = ["volumesnapshotclass", "vsclass"])]
    Volumesnapshotclasses,
    #[value(aliases = ["volumesnapshotcontent", "vsc"])]
    Volumesnapshotcontents,
    #[value(alias = "deviceclass")]
    Deviceclasses,
    #[value(alias = "resourceslice")]
    Resourceslices,
    #[value(alias = "resourceclaim")]
    Resourceclaims,
    #[value(alias = "resourceclaimtemplate")]
    Resourceclaimtemplates,
    #[value(alias = "devicetaintrule")]
    Devicetaintrules,
    #[value(aliases = ["namespace", "ns"])]
    Namespaces,
}

/// A kind, by who keeps its objects.
#[derive(Clone, Copy)]
pub enum Kept {
    ByBinder(Kind),
    ByApi(server::Kind),
}

impl ObjectKind {
    pub fn kept(self) -> Kept {
        match self {
            Self::Pvc => Kept::ByBinder(Kind::Claim),
            Self::Pv => Kept::ByBinder(Kind::Volume),
            Self::Sc => Kept::ByBinder(Kind::Class),
            Self::Csidriver => Kept::ByBinder(Kind::Driver),
            Self::Secret => Kept::ByBinder(Kind::Secret),
            Self::Volumesnapshots => Kept::ByBinder(Kind::Snapshot),
            Self::Volumesnapshotclasses => Kept::ByBinder(Kind::SnapshotClass),
            Self::Volumesnapshotcontents => Kept::ByBinder(Kind::SnapshotContent),
            Self::Deviceclasses => Kept::ByApi(server::Kind::DeviceClass),
            Self::Resourceslices => Kept::ByApi(server::Kind::ResourceSlice),
            Self::Resourceclaims => Kept::ByApi(server::Kind::ResourceClaim),
            Self::Resourceclaimtemplates => Kept::ByApi(server::Kind::ResourceClaimTemplate),
            Self::Devicetaintrules => Kept::ByApi(server::Kind::DeviceTaintRule),
            Self::Namespaces => Kept::ByApi(server::Kind::Namespace),
        }
    }

    /// The name under which the daemon knows the kind.
    pub fn name(self) -> String {
        match self.kept() {
            Kept::ByBinder(kind) => kind.short().to_owned(),
            Kept::ByApi(kind) => kind.plural(),
        }
    }

    /// What one object is called.
    pub fn noun(self) -> String {
        match self.kept() {
            Kept::ByBinder(kind) => kind.short().to_owned(),
            Kept::ByApi(kind) => kind.singular(),
        }
    }
}
