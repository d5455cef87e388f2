//! The looks at the machine that the core asks for. They block, so they run on a pool.

use std::sync::Arc;

use crate::base::linux::mount_table::MountTable;
use crate::base::text::printable;
use crate::grants::allocation::LoosePath;
use crate::grants::core::{Survey, SurveyPlan};
use crate::grants::record::Container;
use crate::grants::tasks::TaskContext;
use crate::views::ProcessView;
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::{Job, Running};
use crate::workloads::oci::kill_if_unstarted;

const MAX_LISTED: usize = 32;
const MAX_COUNTS: usize = 10;

/// The processes that are left of a job.
pub struct Count {
    pub listed: Vec<ProcessView>,
    pub unlisted: usize,
    pub oldest: Option<Running>,
}

impl Count {
    /// A count that fails finds the job alive, and the next tick has another.
    pub const UNKNOWN: Self = Self { listed: Vec::new(), unlisted: 0, oldest: None };
}

/// Returns `None` if the job has no process left.
pub fn count_survivors(job: &Job) -> Option<Count> {
    // Every survivor may end between the listing and the watch, and nothing would then wake the owner.
    for _ in 0..MAX_COUNTS {
        let Ok(survivors) = job.survivors() else { break };
        let survivors = survivors?;
        let oldest = survivors.iter().find_map(|process| Running::find(process.pid).ok().flatten());
        if oldest.is_some() {
            let unlisted = survivors.len().saturating_sub(MAX_LISTED);
            let listed =
                survivors.into_iter().take(MAX_LISTED).map(|it| ProcessView { pid: it.pid, name: it.name });
            return Some(Count { listed: listed.collect(), unlisted, oldest });
        }
    }
    Some(Count::UNKNOWN)
}

pub fn end_if_unstarted(Container { id, process, .. }: &Container) {
    match kill_if_unstarted(id, *process) {
        Ok(true) => log::warn!(
            "ended the container {:.12}, which its engine has created and not started",
            printable(id)
        ),
        Ok(false) => {}
        Err(cause) => log::debug!("cannot tell whether process {} has been started: {cause}", process.pid),
    }
}

/// Returns `None` if it cannot look. The next tick has another survey.
pub fn survey(plan: &SurveyPlan, context: &TaskContext, vendor_specs: &Arc<Catalog>) -> Option<Survey> {
    let mut intact = context.specs.grants().ok()?;
    for (name, paths) in &plan.loose_paths {
        if paths.iter().any(LoosePath::has_changed) {
            intact.remove(name);
        }
    }
    let mounts = if plan.volumes.is_empty() { None } else { MountTable::read().ok() };
    let unmounted =
        plan.volumes.iter().filter_map(|(id, part)| Some((*id, part.lost_mount(mounts.as_ref()?)?)));
    let vendor_specs = plan.needs_vendor_specs.then(|| vendor_specs.refreshed(&context.vendor_dirs));
    Some(Survey { vendor_specs: vendor_specs.transpose().ok()?, intact, unmounted: unmounted.collect() })
}
