//! Everything that is done to a volume: create, attach, stage, publish, expand, measure, snapshot, and their reverses.
//!
//! Invariant: a volume has at most one task running, so its driver never gets two calls about it from us at once.

mod containers;
mod group;
mod label;
mod local;
mod mount;
mod occupants;
mod other_mounts;
mod owner;
mod paths;
mod read_only;
mod record;
mod session;
mod snapshots;
mod source;
mod storage;
mod unmount;
mod walk;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

use super::objects::Key;
use crate::base::files::advice;
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::{Cancel, NoAnswer, Probe, ask, spawn_named, tell};
use crate::plugins::csi::{Driver, SecretValues};
use crate::rpc::{Failure, await_answer};
use crate::store::Store;
use occupants::{Location, Occupant};
use owner::{Message, Owner, Task};

pub use containers::Containers;
pub use read_only::ReadOnlyMounts;
pub use record::Record;
pub use session::Session;
pub use snapshots::{Origin, SnapshotOrder};
pub use source::{Access, CsiSource, Source, VolumeId};
pub use storage::{Expanded, Order, Usage};

/// How long a client waits for drivers to measure their volumes.
const USAGE_PATIENCE: Duration = Duration::from_millis(500);

/// Looks a secret up. Each attempt looks it up again, so that a corrected secret takes effect.
pub type Secrets = Arc<dyn Fn(&Key) -> Result<SecretValues, Failure> + Send + Sync>;

pub struct Settings {
    pub root: PathBuf,
    pub node_name: String,
    pub boot: String,
    /// The limit for each driver's pool.
    pub max_threads: u32,
}

/// A grant that uses volumes. Drivers see it as a pod. It is stored with the grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Consumer {
    pub uid: String,
    pub name: String,
    pub user: u32,
    /// Whether it is a standing grant or the volume driver's, for which no user is there to see whose volume claim it
    /// gets.
    pub is_standing: bool,
    /// The group that is to own the files.
    pub group: Option<u32>,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub volume: i64,
    /// The capacity in the volume claim's status. It is less than the volume's while the file system has yet to be
    /// grown.
    pub file_system: i64,
}

pub struct MountRequest {
    pub source: Source,
    pub read_only: bool,
    pub sizes: Sizes,
    /// Whether the grant is being acquired. A grant that is held already must get its volumes back, even if
    /// something about them falls short.
    pub is_first: bool,
    /// Where the disk of a local volume was mounted when this grant last had it.
    pub disk: Option<PathBuf>,
}

/// A volume that is ready for use. It is stored with its grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mounted {
    pub volume: String,
    pub host_path: String,
    /// Whether the volume has the volume mode `Block`.
    pub is_device: bool,
    /// Whether it is a `hostPath` volume that has the mode `Filesystem`, but whose path is a device file.
    #[serde(default)]
    pub is_path_of_device: bool,
    pub read_only: bool,
    /// For the container runtime's mount.
    pub options: Vec<String>,
    /// The mount point that holds the volume, as the kernel lists it. It is unset for the root file system, and if
    /// there is no mount.
    pub mount_point: Option<PathBuf>,
    /// All the warnings about the volume, joined into one text.
    pub warning: Option<String>,
    /// Set for the file or directory of a `local` or `hostPath` volume.
    #[serde(default, rename = "place")]
    pub location: Option<Location>,
}

impl Mounted {
    /// Whether the volume is a device file. A read-only mount does not keep anyone from writing to such a volume.
    pub fn is_device_file(&self) -> bool {
        self.is_device || self.is_path_of_device
    }

    /// Its path with the links resolved. This looks at no file, since a volume's server may be dead.
    pub fn real_path(&self) -> &Path {
        let real = self.location.as_ref().map(|location| &location.real).or(self.mount_point.as_ref());
        real.map_or(Path::new(&self.host_path), PathBuf::as_path)
    }

    /// The mount point of the disk under a `local` or `hostPath` volume.
    pub fn disk(&self) -> Option<&PathBuf> {
        self.mount_point.as_ref().filter(|_| self.location.is_some())
    }
}

fn joined(warnings: Vec<String>) -> Option<String> {
    (!warnings.is_empty()).then(|| warnings.join(". Also, "))
}

pub fn mount_table() -> Result<MountTable, Failure> {
    MountTable::read().map_err(|cause| {
        Failure::postponed(format!("cannot list the mounts: {cause}; {}", advice(&cause, "mount /proc")))
    })
}

/// The handle of the volumes' owner thread.
#[derive(Clone)]
pub struct Volumes(Sender<Message>);

impl Volumes {
    pub fn start(settings: Settings, store: Store, records: Vec<Record>) -> io::Result<Self> {
        let (inbox, messages) = unbounded();
        let owner = Owner::new(settings, store, records, inbox.clone());
        spawn_named("volumes", move || owner.run(&messages))?;
        Ok(Self(inbox))
    }

    pub fn probe(&self) -> Probe {
        Probe::new("volumes", &self.0, Message::Ping)
    }

    pub fn note_driver(&self, name: &str, driver: Option<Arc<Driver>>) {
        tell(&self.0, Message::Driver(name.to_owned(), driver));
    }

    /// Queues `work` without blocking. `report` must not block.
    pub fn run<T: 'static>(
        &self,
        volume: VolumeId,
        work: impl FnOnce(&mut Session) -> Result<T, Failure> + Send + 'static,
        report: impl FnOnce(Result<T, Failure>) + Send + 'static,
    ) {
        tell(&self.0, Message::Run(volume, Task::new(None, Cancel::never(), work, report)));
    }

    /// Makes a volume ready for a consumer. After a failure, as after a success, [`Self::unmount`] undoes whatever
    /// was done.
    pub fn mount(
        &self,
        consumer: &Consumer,
        request: MountRequest,
        secrets: &Secrets,
        cancel: &Cancel,
    ) -> Result<Mounted, Failure> {
        let (_wanted, waiting) = Cancel::pair();
        let volume = request.source.id();
        let uid = consumer.uid.clone();
        let consumer = consumer.clone();
        let secrets = secrets.clone();
        let answer = self.submit(volume, Some(uid), waiting, move |session| match &request.source {
            Source::Csi(source) => session.mount(source, &consumer, &request, &secrets),
            Source::Local(source) => source.offer(&consumer, &request, session),
        });
        await_answer(&answer, cancel, None)
    }

    /// Undoes all of a consumer's mounts. With `abandon`, it forgets those that the driver cannot undo, if
    /// nothing is mounted at their paths.
    pub fn unmount(
        &self,
        consumer: &Consumer,
        abandon: bool,
        secrets: &Secrets,
        cancel: &Cancel,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let (_wanted, waiting) = Cancel::pair();
        let volumes = ask("volumes", &self.0, |reply| Message::UsedBy(consumer.uid.clone(), reply));
        let begin = |volume| {
            let uid = consumer.uid.clone();
            let secrets = secrets.clone();
            self.submit(volume, None, waiting.clone(), move |session| {
                session.unmount(&uid, abandon, &secrets)
            })
        };
        let answers: Vec<_> = volumes.map_err(Failure::postponed)?.into_iter().map(begin).collect();
        let results: Vec<_> = answers.iter().map(|answer| await_answer(answer, cancel, deadline)).collect();
        results.into_iter().collect::<Result<(), _>>()?;
        tell(&self.0, Message::Vacate(consumer.uid.clone()));
        Ok(())
    }

    /// Counts the directory of a stored grant as taken.
    pub fn hold(&self, consumer: &Consumer, volume: &Mounted) {
        if let Some(location) = volume.location.clone() {
            let occupant = Occupant { grant: consumer.name.clone(), volume: volume.volume.clone(), location };
            tell(&self.0, Message::Hold { uid: consumer.uid.clone(), occupant });
        }
    }

    pub fn problems(&self) -> Result<Vec<String>, NoAnswer> {
        ask("volumes", &self.0, Message::Problems)
    }

    /// Returns each volume's usage, by the name of its PersistentVolume. Drivers are asked again for figures that
    /// are older than `max_age`. If a driver is slow, the old figures are returned.
    pub fn usage(&self, max_age: Duration) -> Result<HashMap<String, Usage>, NoAnswer> {
        let (measuring, measured) = bounded(0);
        tell(&self.0, Message::Measure(max_age, measuring));
        let _ = measured.recv_timeout(USAGE_PATIENCE);
        ask("volumes", &self.0, Message::Usage)
    }

    fn submit<T: Send + 'static>(
        &self,
        volume: VolumeId,
        mounts_for: Option<String>,
        cancel: Cancel,
        work: impl FnOnce(&mut Session) -> Result<T, Failure> + Send + 'static,
    ) -> Receiver<Result<T, Failure>> {
        let (reply, answer) = bounded(1);
        tell(
            &self.0,
            Message::Run(volume, Task::new(mounts_for, cancel, work, move |result| tell(&reply, result))),
        );
        answer
    }
}
