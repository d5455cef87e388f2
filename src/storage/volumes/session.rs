//! What a task works with while it has exclusive use of a volume.

use std::sync::Arc;

use crossbeam_channel::Sender;

use super::owner::Message;
use super::{Record, Secrets, Settings, VolumeId};
use crate::base::threads::{Cancel, tell};
use crate::plugins::csi::{Driver, SecretValues, no_driver};
use crate::rpc::Failure;
use crate::storage::objects::Key;
use crate::store::{Store, Table};

pub struct TaskContext {
    pub settings: Settings,
    pub store: Store,
    pub inbox: Sender<Message>,
}

pub struct Session {
    pub(super) context: Arc<TaskContext>,
    pub(super) volume: VolumeId,
    pub(super) driver: Option<Arc<Driver>>,
    /// The volume's record as it was when the task began.
    pub(super) record: Option<Record>,
    /// Whether the driver has as many volumes on this machine as it allows.
    pub(super) is_full: bool,
    pub(super) cancel: Cancel,
}

impl Session {
    pub(super) fn driver(&self) -> Result<&Driver, Failure> {
        self.driver.as_deref().ok_or_else(|| Failure::postponed(no_driver(&self.volume.driver)))
    }

    /// Stores the record, and returns once it is durable. A record without targets is deleted.
    pub(super) fn save(&self, record: &Record) -> Result<(), Failure> {
        let record = Some(record).filter(|record| !record.targets.is_empty());
        let json = record.map(serde_json::to_string).transpose().map_err(Failure::lasting)?;
        let name = format!("{}/{}", self.volume.driver, self.volume.handle);
        self.context.store.write(Table::Mounts, vec![(name, json)]).map_err(Failure::postponed)?;
        tell(&self.context.inbox, Message::Saved(self.volume.clone(), record.cloned().map(Box::new)));
        Ok(())
    }
}

pub fn look_up(secrets: &Secrets, key: &Option<Key>) -> Result<SecretValues, Failure> {
    key.as_ref().map_or_else(|| Ok(SecretValues::new()), |key| secrets(key))
}
