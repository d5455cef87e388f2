//! All that the store holds, read into the types that the owners start with.

use std::path::Path;

use anyhow::{Context, Result};

use super::storage;
use crate::dra;
use crate::grants;
use crate::hooks;
use crate::kube;
use crate::store::history::HistoryRow;
use crate::store::{Contents, Mirror, Table};
use crate::volume_driver;
use crate::workloads::jobs;

pub struct Stored {
    pub(super) grants: grants::Stored,
    pub(super) ended: Vec<HistoryRow>,
    pub(super) volumes: storage::Stored,
    pub(super) hooks: hooks::Stored,
    pub(super) cluster: kube::Stored,
    pub(super) api: kube::server::Stored,
    pub(super) claims: Vec<dra::Record>,
    pub(super) engine_volumes: volume_driver::Stored,
}

impl Stored {
    pub fn read(contents: Contents) -> Result<Self> {
        let grants = grants::Stored::read(&contents)?;
        Ok(Self {
            ended: HistoryRow::read_all(&contents)?,
            volumes: storage::Stored::read(&contents)?,
            hooks: hooks::Stored::read(&contents)?,
            cluster: kube::Stored::read(&contents, grants.holds_claims_of_a_cluster())?,
            api: kube::server::Stored::read(&contents)?,
            claims: contents.records(Table::Claims, |record| serde_json::from_str(record))?,
            engine_volumes: volume_driver::Stored::read(&contents)?,
            grants,
        })
    }
}

pub fn boot_id() -> Result<String> {
    jobs::boot_id().context("cannot read the kernel's boot_id; mount all of /proc")
}

pub fn mirror(run_dir: &Path) -> Result<Mirror> {
    Ok(Mirror::new(run_dir, &boot_id()?))
}
