//! Lists one of a follower's collections, and decides when to do so again.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::time::Instant;

use super::{Follower, PAUSE_AFTER_OVERRUN, Report, UNPROCESSABLE, own_error};
use crate::hooks::watches::item::{Head, Key};
use crate::kube::{ApiError, ApiPath, List, ServedKind};

impl Follower {
    pub(super) fn list(&mut self, id: u64) {
        let Some(source) = self.sources.get(&id) else { return };
        let path = source.subscription.path.clone();
        let listed = match source.scope.clone().zip(self.kind.clone().ok()) {
            Some((scope, kind)) => self.list_objects(&path, scope, &kind),
            None => self.list_namespaces(&path),
        };
        let Some(source) = self.sources.get_mut(&id) else { return };
        let wait = match listed {
            Ok(version) => {
                source.listed_at = Some(version);
                source.failures = 0;
                source.list_error = None;
                self.watched.relist_period
            }
            Err(error) => {
                source.failures = source.failures.saturating_add(1);
                let is_own = error.is(UNPROCESSABLE);
                source.list_error = Some(error);
                Some(if is_own { PAUSE_AFTER_OVERRUN } else { self.retries.after(source.failures) })
            }
        };
        source.list_due = wait.map(|wait| Instant::now() + wait);
    }

    /// Each object is filtered as its page comes, so those that are not kept are never in memory together.
    fn list_objects(&self, path: &ApiPath, scope: Key, kind: &ServedKind) -> Result<String, ApiError> {
        let overrun = OnceCell::new();
        let List { items, version } = self.api.list(path, |json: &str| {
            if overrun.get().is_some() {
                return Ok(None);
            }
            let filters = &mut *self.filters.borrow_mut();
            let (key, item) = serde_json::from_str::<Head>(json)?.item(json, kind, &self.watched, filters);
            if let Some(error) = item.filter_error().filter(|_| filters.is_down()) {
                overrun.get_or_init(|| own_error(format!("on {} {key}, its jqFilter {error}", kind.name)));
            }
            Ok(Some((key, item)))
        })?;
        if let Some(error) = overrun.into_inner() {
            return Err(error);
        }
        (self.report)(Report::Listed(scope, items.into_iter().flatten().collect()));
        Ok(version)
    }

    fn list_namespaces(&mut self, path: &ApiPath) -> Result<String, ApiError> {
        let name = |json: &str| serde_json::from_str(json).map(|it: Head| String::from(it.metadata.name));
        let List { items, version } = self.api.list(path, name)?;
        let listed = BTreeSet::from_iter(items);
        for gone in &self.namespaces - &listed {
            self.leave(&gone);
        }
        self.namespaces = listed;
        Ok(version)
    }
}
