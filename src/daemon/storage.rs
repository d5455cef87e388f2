//! Starts the threads that deal with volumes.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::{Receiver, bounded};

use super::Config;
use crate::base::threads::Backoff;
use crate::grants::Storage;
use crate::kube::{Cluster, CsiEntry};
use crate::plugins::csi::{Driver, NodeInfo};
use crate::storage::binder::{self, Binder};
use crate::storage::objects::Object;
use crate::storage::volumes::{self, Record, Volumes};
use crate::store::{Contents, Store, Table};
use crate::telemetry::events::Events;

/// What the store holds about volumes.
pub struct Stored {
    objects: Vec<Object>,
    mounts: Vec<Record>,
}

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        let mounts = contents.records(Table::Mounts, |record| serde_json::from_str(record))?;
        Ok(Self { objects: contents.records(Table::Objects, Object::from_record)?, mounts })
    }

    /// Starts the volumes' owner and the binder. It also returns the channel of the binder's retry hints.
    pub fn start(
        self,
        config: &Config,
        store: &Store,
        boot: &str,
        events: &Events,
        cluster: Option<&Cluster>,
    ) -> io::Result<(Storage, Receiver<()>)> {
        let settings = volumes::Settings {
            root: config.root_dir.clone(),
            node_name: config.node.name.clone(),
            boot: boot.to_owned(),
            max_threads: config.manager.max_pool_threads,
        };
        let volumes = Volumes::start(settings, store.clone(), self.mounts)?;
        let (retry_hints, announced) = bounded(1);
        let peers = binder::Peers {
            node: config.node.clone(),
            default_fs_types: config.default_fs_types.clone(),
            volumes: volumes.clone(),
            events: events.clone(),
            retries: Backoff { first: config.manager.initial_backoff, longest: config.manager.max_backoff },
            retry_hints,
        };
        let binder = match cluster {
            Some(cluster) => {
                if !self.objects.is_empty() {
                    log::warn!(
                        "the store's own storage objects are kept, and not used while there is a --kubeconfig"
                    );
                }
                Binder::start_in(cluster, peers)?
            }
            None => Binder::start(store.clone(), self.objects, peers)?,
        };
        Ok((Storage { binder, volumes, root_dir: config.root_dir.clone() }, announced))
    }
}

/// Returns the function that announces a driver. The volumes' owner is told before the binder, since the binder
/// reacts by sending it tasks.
pub fn announce_drivers(storage: Storage, cluster: Option<Cluster>) -> impl Fn(&str, Option<Arc<Driver>>) {
    move |name, driver| {
        let topology = driver.as_ref().map(|driver| driver.info.topology.clone());
        let entry = driver.as_ref().map(|driver| {
            let NodeInfo { node_id, topology, max_volumes } = driver.info.clone();
            CsiEntry { node_id, topology, max_volumes }
        });
        if let Some(cluster) = &cluster {
            cluster.publish_driver(name, entry);
        }
        storage.volumes.note_driver(name, driver);
        storage.binder.note_driver(name, topology);
    }
}
