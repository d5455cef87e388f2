//! Knows Kubernetes' CSI sidecars by their programs, since vendors name the containers as they like.

use super::spec::Container;

/// The socket that every sidecar uses if it has no `--csi-address`.
pub const DEFAULT_SOCKET: &str = "/run/csi/socket";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sidecar {
    Provisioner,
    Attacher,
    Resizer,
    Snapshotter,
    /// It reports on volumes, or changes their attributes, through objects that only a cluster has.
    ClusterHelper,
    /// It belongs to the cluster, and calls no driver.
    SnapshotController,
    Registrar,
    LivenessProbe,
}

/// A mirror may put its own words before these names.
const NAMES: [(&str, Sidecar); 17] = [
    ("csi-provisioner", Sidecar::Provisioner),
    ("external-provisioner", Sidecar::Provisioner),
    ("csi-attacher", Sidecar::Attacher),
    ("external-attacher", Sidecar::Attacher),
    ("csi-resizer", Sidecar::Resizer),
    ("external-resizer", Sidecar::Resizer),
    ("csi-snapshotter", Sidecar::Snapshotter),
    ("external-snapshotter", Sidecar::Snapshotter),
    ("external-health-monitor-controller", Sidecar::ClusterHelper),
    ("external-health-monitor-agent", Sidecar::ClusterHelper),
    ("csi-snapshot-metadata", Sidecar::ClusterHelper),
    ("volume-modifier-for-k8s", Sidecar::ClusterHelper),
    ("cluster-driver-registrar", Sidecar::ClusterHelper),
    ("snapshot-controller", Sidecar::SnapshotController),
    ("node-driver-registrar", Sidecar::Registrar),
    ("csi-driver-registrar", Sidecar::Registrar),
    ("livenessprobe", Sidecar::LivenessProbe),
];

impl Sidecar {
    pub fn of(container: &Container) -> Option<Self> {
        let repository = container.image.split('@').next()?.rsplit('/').next()?.split(':').next()?;
        let program = container.command.first().map_or("", String::as_str);
        let known = NAMES.iter().find(|(name, _)| program.ends_with(name) || repository.ends_with(name));
        known.map(|(_, sidecar)| *sidecar)
    }

    /// Why it does not run, if it does not.
    pub fn reason_against(self) -> Option<&'static str> {
        match self {
            Self::Provisioner => Some("nodeplug provisions volumes itself"),
            Self::Attacher => Some("nodeplug attaches volumes itself"),
            Self::Resizer => Some("nodeplug grows volumes itself"),
            Self::Snapshotter | Self::SnapshotController => Some("nodeplug takes snapshots itself"),
            Self::ClusterHelper => Some("it works on objects that only a cluster has"),
            Self::Registrar | Self::LivenessProbe => None,
        }
    }

    pub fn calls_controller(self) -> bool {
        matches!(self, Self::Provisioner | Self::Attacher | Self::Resizer | Self::Snapshotter)
    }
}

/// Finds the last value of a flag, in any of the forms that Go's programs take.
pub fn flag_value<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    let value_at = |(index, argument): (usize, &'a String)| match argument
        .strip_prefix('-')?
        .trim_start_matches('-')
        .strip_prefix(name)?
    {
        "" => arguments.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    };
    arguments.iter().enumerate().rev().find_map(value_at)
}
