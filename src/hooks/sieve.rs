//! A thread for each hook that has filters, so that a slow filter holds up no other hook.

use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use crossbeam_channel::{Sender, unbounded};

use super::config::{Binding, Config};
use super::context;
use super::filter::Filters;
use super::run::Environment;
use crate::base::threads::{Cancel, CancelOnDrop, tell};
use crate::telemetry::events::Record;

/// An event for a binding that takes its type.
pub struct Offer {
    pub binding: Arc<Binding>,
    pub event: Arc<Record>,
    /// The grant whose devices it blocks.
    pub grant_id: Option<u64>,
    pub since: Instant,
}

/// The context, unless the filter turned the event down.
pub type Verdict = Result<Option<String>, String>;

/// All of a hook's events pass through it, which keeps their order.
pub struct Sieve {
    offers: Sender<Offer>,
    _in_use: CancelOnDrop,
}

impl Sieve {
    pub fn start(
        config: Arc<Config>,
        environment: Environment,
        report: impl Fn(Offer, Verdict) + Send + 'static,
    ) -> io::Result<Self> {
        let ((offers, offered), (in_use, replaced)) = (unbounded::<Offer>(), Cancel::pair());
        thread::Builder::new().name("hook-filter".to_owned()).spawn(move || {
            let mut filters = Filters::new(environment);
            // So that the first event does not wait for this. A failure comes again with that event.
            config.filters().filter(|(it, _)| it.takes_events()).for_each(|(_, it)| drop(filters.check(it)));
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
                report(offer, verdict);
            }
        })?;
        Ok(Self { offers, _in_use: in_use })
    }

    pub fn offer(&self, offer: Offer) {
        tell(&self.offers, offer);
    }

    pub fn backlog(&self) -> usize {
        self.offers.len()
    }
}
