//! What released grants owe to blocking bindings.
//!
//! Invariant: a debt has at most one task, and none once it is paid. It is kept until its grant closes the
//! account, so a repeated demand never starts a hook on devices that are about to be freed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::Owner;
use crate::base::threads::tell;
use crate::hooks::blocking::{Demand, News, Notify, Request};
use crate::hooks::catalog::{Catalog, Startup};
use crate::hooks::config::{Binding, Config};
use crate::hooks::sieve::{Offer, Verdict};
use crate::telemetry::events::Record;
use crate::views::Blocker;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Unoffered,
    Offered,
    FilterFailed,
    /// Or running.
    Queued,
    Paid,
}

#[derive(Default)]
struct Debt {
    stage: Stage,
    /// Of its latest run, or its filter.
    error: Option<String>,
}

struct Account {
    event: Arc<Record>,
    notify: Notify,
    debts: BTreeMap<Blocker, Debt>,
    /// As the grant last heard it.
    trouble: Option<String>,
}

#[derive(Default)]
pub struct Ledger {
    /// By grant. They are offered in the order in which they were opened.
    accounts: Vec<(u64, Account)>,
    /// Who waits until no hook runs for a grant.
    closers: Vec<(u64, Sender<()>)>,
}

impl Ledger {
    pub fn retry_filters(&mut self) {
        let debts = self.accounts.iter_mut().flat_map(|(_, account)| account.debts.values_mut());
        debts.filter(|debt| debt.stage == Stage::FilterFailed).for_each(|debt| debt.stage = Stage::Unoffered);
    }

    pub fn unqueue(&mut self, grant_id: u64, hook: &str, binding: &Binding) {
        self.debt(grant_id, hook, binding).into_iter().for_each(|debt| debt.stage = Stage::Unoffered);
    }

    pub fn note_failure(&mut self, grant_id: u64, hook: &str, binding: &Binding, error: &str) {
        self.debt(grant_id, hook, binding).into_iter().for_each(|debt| debt.error = Some(error.to_owned()));
    }

    pub fn pay(&mut self, grant_id: u64, hook: &str, binding: &Binding) {
        self.debt(grant_id, hook, binding).into_iter().for_each(|debt| debt.stage = Stage::Paid);
        self.account(grant_id).inspect(|account| (account.notify)(News::Paid));
    }

    fn account(&mut self, grant_id: u64) -> Option<&mut Account> {
        self.accounts.iter_mut().find(|(id, _)| *id == grant_id).map(|(_, account)| account)
    }

    fn debt(&mut self, grant_id: u64, hook: &str, binding: &Binding) -> Option<&mut Debt> {
        self.account(grant_id)?
            .debts
            .get_mut(&Blocker { hook: hook.to_owned(), binding: binding.name.clone() })
    }
}

impl Account {
    /// Replaces the debt to each hook that was loading at the release with one for each of its blocking bindings.
    fn learn_bindings(&mut self, catalog: &Catalog) {
        let is_known = |blocker: &Blocker| {
            blocker.binding.is_empty() && catalog.named(&blocker.hook).is_none_or(|hook| !hook.is_stale)
        };
        let known: Vec<_> = self.debts.extract_if(.., |blocker, _| is_known(blocker)).collect();
        for (Blocker { hook, .. }, _) in &known {
            let config = catalog.named(hook).and_then(|hook| hook.config.as_ref());
            for binding in config.iter().flat_map(|config| config.blocking()) {
                self.debts.entry(Blocker { hook: hook.clone(), binding: binding.name.clone() }).or_default();
            }
        }
        if !known.is_empty() {
            // This has the grant ask what it still owes.
            (self.notify)(News::Paid);
        }
    }

    fn unpaid(&self) -> impl Iterator<Item = (&Blocker, &Debt)> {
        self.debts.iter().filter(|(_, debt)| debt.stage != Stage::Paid)
    }
}

impl Owner {
    pub(super) fn serve(&mut self, request: Request) {
        match request {
            Request::List(reply) => self.list_blockers(reply),
            Request::Demand(Demand { grant_id, event, owed, notify }, reply) => {
                let unpaid = |account: &mut Account| account.unpaid().map(|(it, _)| it.clone()).collect();
                let remaining = self.ledger.account(grant_id).map(unpaid).unwrap_or_else(|| {
                    let debts = owed.iter().map(|blocker| (blocker.clone(), Debt::default())).collect();
                    self.ledger.accounts.push((grant_id, Account { event, notify, debts, trouble: None }));
                    owed
                });
                // First, so that the grant knows of a hook that is missing when its release is answered.
                self.review_debts();
                tell(&reply, remaining);
            }
            Request::Close(grant_id, reply) => {
                self.ledger.accounts.retain(|(id, _)| *id != grant_id);
                self.queues.values_mut().for_each(|queue| queue.withdraw(grant_id));
                let runs = self.running.values_mut().filter(|run| run.batch.head.grant_id == Some(grant_id));
                runs.for_each(|run| run.stop());
                self.catalog.0.values_mut().for_each(|hook| hook.faults.forget_grant(grant_id));
                self.ledger.closers.push((grant_id, reply));
                self.review_debts();
            }
        }
    }

    /// Offers the debts whose hooks can take them, and tells each grant what has changed for it.
    pub(super) fn review_debts(&mut self) {
        let is_running =
            |grant_id: u64| self.running.values().any(|run| run.batch.head.grant_id == Some(grant_id));
        self.ledger
            .closers
            .extract_if(.., |(id, _)| !is_running(*id))
            .for_each(|(_, reply)| tell(&reply, ()));

        let (mut offers, has_scanned) = (Vec::new(), self.backlog.is_none());
        for (grant_id, account) in self.ledger.accounts.iter_mut().filter(|_| has_scanned) {
            account.learn_bindings(&self.catalog);
            let mut troubles = Vec::new();
            let is_open = |(blocker, debt): &(&Blocker, &mut Debt)| {
                debt.stage != Stage::Paid && !blocker.binding.is_empty()
            };
            for (blocker, debt) in account.debts.iter_mut().filter(is_open) {
                let found = find_binding(&self.catalog, blocker);
                if let (Ok(Some(binding)), Stage::Unoffered) = (&found, debt.stage) {
                    debt.stage = Stage::Offered;
                    let (binding, event) = (Arc::clone(binding), account.event.clone());
                    let offer = Offer { binding, event, grant_id: Some(*grant_id), since: Instant::now() };
                    offers.push((blocker.hook.clone(), offer));
                }
                let trouble = found.err().or_else(|| debt.error.clone());
                troubles.extend(trouble.map(|trouble| format!("hook {}: {trouble}", blocker.hook)));
            }
            let trouble = troubles.into_iter().next();
            if trouble != account.trouble {
                (account.notify)(News::Trouble(trouble.clone()));
                account.trouble = trouble;
            }
        }
        offers.into_iter().for_each(|(hook, offer)| self.offer(&hook, offer));
    }

    /// `verdict` is unset if the binding has changed meanwhile. It returns the context that is to be queued.
    pub(super) fn note_debts_verdict(
        &mut self,
        grant_id: u64,
        hook: &str,
        binding: &Binding,
        verdict: Option<Verdict>,
    ) -> Option<String> {
        let debt = self.ledger.debt(grant_id, hook, binding).filter(|debt| debt.stage == Stage::Offered)?;
        match verdict {
            Some(Ok(Some(context))) => {
                debt.stage = Stage::Queued;
                return Some(context);
            }
            Some(Ok(None)) => {
                log::info!("hook {hook}: the jqFilter of {:?} lets a grant go without a run", binding.name);
                self.ledger.pay(grant_id, hook, binding);
            }
            Some(Err(error)) => {
                debt.stage = Stage::FilterFailed;
                self.scans.retry(debt.error.replace(error).is_none());
            }
            None => debt.stage = Stage::Unoffered,
        }
        self.review_debts();
        None
    }
}

/// `None` while its configuration may be about to change. An error says why it cannot be run.
fn find_binding<'a>(
    catalog: &'a Catalog,
    Blocker { hook, binding }: &Blocker,
) -> Result<Option<&'a Arc<Binding>>, String> {
    let hook = catalog.named(hook).ok_or("it is missing; put it back")?;
    if let Some(reason) = hook.broken.as_ref().or(hook.inactive.as_ref()) {
        return Err(reason.clone());
    }
    if hook.startup == Startup::Failing {
        return Err(format!(
            "its onStartup has to succeed first, and {}",
            hook.error().as_deref().unwrap_or("it failed")
        ));
    }
    let find = |config: &'a Arc<Config>| {
        let found = config.blocking().find(|it| it.name == *binding);
        found.ok_or_else(|| format!("it no longer has the blocking binding {binding:?}; put that back"))
    };
    hook.config.as_ref().filter(|_| !hook.is_stale && hook.asking.is_none()).map(find).transpose()
}
