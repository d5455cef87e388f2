//! How far a volume is set up on this machine, as the store holds it. Every later release must be able to read
//! these records.
//!
//! Invariant: a step is stored as `Unknown` before its call or its reverse is made.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::CsiSource;
use super::paths::Paths;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Step {
    #[default]
    NotDone,
    /// The driver has refused every call, so it should have done nothing. The reverse is still tried once.
    Refused,
    Unknown,
    Done,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub published: Step,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub source: CsiSource,
    /// The `--root-dir` that the volume's paths are under. The flag may have changed since.
    pub root: PathBuf,
    /// The boot in which the steps that are `Done` were done.
    pub boot: String,
    pub attached: Step,
    /// The ID of the node that the volume is attached to. The driver may later report another ID.
    pub node_id: String,
    pub publish_context: HashMap<String, String>,
    pub staged: Step,
    /// Whether staging has mounted something at the staging path. Some drivers mount nothing there.
    pub staging_is_mount: bool,
    /// The targets, by consumer. A target stays here until all that was done for its consumer alone is undone.
    pub targets: BTreeMap<String, Target>,
    /// The size of the file system when the volume was mounted, or what NodeExpandVolume has since grown it to.
    pub expanded_bytes: i64,
    /// The other mount points that the volume had when it was first published in this boot, such as the driver's
    /// own. It is unset until then.
    pub earlier_mounts: Option<Vec<PathBuf>>,
}

impl Record {
    pub fn new(source: CsiSource, root: PathBuf, boot: String, file_system_bytes: i64) -> Self {
        Self {
            source,
            root,
            boot,
            attached: Step::NotDone,
            node_id: String::new(),
            publish_context: HashMap::new(),
            staged: Step::NotDone,
            staging_is_mount: false,
            targets: BTreeMap::new(),
            expanded_bytes: file_system_bytes,
            earlier_mounts: None,
        }
    }

    /// After a reboot, marks the completed steps as `Unknown`. No step is certain to survive a reboot, but the
    /// driver may remember each of them.
    pub fn enter_boot(&mut self, boot: &str) {
        if self.boot != boot {
            boot.clone_into(&mut self.boot);
            self.earlier_mounts = None;
            for target in self.targets.values_mut() {
                target.published.doubt();
            }
            self.attached.doubt();
            self.staged.doubt();
        }
    }

    pub(super) fn paths(&self) -> Paths {
        Paths::new(&self.root, &self.source)
    }

    /// Empty for a driver that does not stage.
    pub fn staging_path(&self) -> String {
        if self.staged == Step::NotDone { String::new() } else { self.paths().staging.display().to_string() }
    }

    pub fn published(&mut self, consumer: &str) -> &mut Step {
        &mut self.targets.entry(consumer.to_owned()).or_default().published
    }

    /// Finds a consumer for which the volume is mounted in this `boot`. It prefers a consumer that may write.
    pub fn live_target(&self, boot: &str) -> Option<(&String, &Target)> {
        let live =
            self.targets.iter().filter(|(_, target)| target.published == Step::Done && self.boot == boot);
        live.min_by_key(|(_, target)| target.read_only)
    }
}

impl Step {
    pub fn doubt(&mut self) {
        if *self == Self::Done {
            *self = Self::Unknown;
        }
    }
}
