//! A thread for each hook whose bindings filter events, so that a slow filter holds up no other hook.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use crossbeam_channel::{Sender, unbounded};

use super::config::Config;
use super::context;
use super::core::{Offer, Verdict};
use super::error::FilterFailed;
use super::filter::Filters;
use super::run::Environment;
use crate::base::threads::{Cancel, CancelOnDrop, spawn_named, tell};

/// Gets the hook's name, and the verdict on one offer.
type Report = Arc<dyn Fn(String, Offer, Verdict) + Send + Sync>;

pub struct EventFilters {
    /// By hook.
    filters: HashMap<String, EventFilter>,
    environment: Environment,
    report: Report,
}

/// All of a hook's events pass through one, which keeps their order.
struct EventFilter {
    offers: Sender<Offer>,
    _in_use: CancelOnDrop,
}

impl EventFilters {
    pub fn new(environment: Environment, report: Report) -> Self {
        Self { filters: HashMap::new(), environment, report }
    }

    /// Replaces or removes the hook's filter. The earlier one still reports on the offers that it has.
    pub fn set(&mut self, hook: &str, config: Option<Arc<Config>>) -> io::Result<()> {
        self.filters.remove(hook);
        if let Some(config) = config {
            self.filters.insert(hook.to_owned(), self.start(hook.to_owned(), config)?);
        }
        Ok(())
    }

    /// Each offer is reported on once.
    pub fn offer(&self, hook: &str, offer: Offer) {
        match self.filters.get(hook) {
            Some(filter) => tell(&filter.offers, offer),
            None => {
                let error = "its jqFilter has no thread; raise the daemon's limit on tasks";
                (self.report)(hook.to_owned(), offer, Err(FilterFailed(error.to_owned())));
            }
        }
    }

    fn start(&self, hook: String, config: Arc<Config>) -> io::Result<EventFilter> {
        let (offers, offered) = unbounded::<Offer>();
        let (in_use, replaced) = Cancel::pair();
        let mut filters = Filters::new(self.environment.clone());
        let report = self.report.clone();
        spawn_named("hook-filter", move || {
            // This starts jq before the first event needs it. A failure comes again with that event.
            for (_, filter) in config.filters().filter(|(binding, _)| binding.takes_events()) {
                let _ = filters.check(filter);
            }
            let mut last_error = None;
            for offer in offered {
                let verdict = match last_error.take().filter(|_| replaced.is_cancelled()) {
                    // A filter that loops would take hours over its backlog.
                    Some(error) => Err(error),
                    None => {
                        if let Some(filter) = offer.binding.filter() {
                            filters.await_start(filter, &replaced);
                        }
                        context::of_filtered_event(&offer.binding, &offer.event, &mut filters)
                    }
                };
                last_error = verdict.as_ref().err().cloned();
                report(hook.clone(), offer, verdict);
            }
        })?;
        Ok(EventFilter { offers, _in_use: in_use })
    }
}
