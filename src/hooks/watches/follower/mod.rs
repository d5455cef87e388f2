//! A thread for each `kubernetes` binding: it finds the kind, follows the namespaces, lists, and runs the filter.

mod listing;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{at, never, select};
use k8s_openapi::api::core::v1::Namespace;

use super::hub::{Hub, Listener, News, Subscription};
use super::item::{Head, Item, Key};
use crate::base::threads::{Backoff, Cancel, spawn_named};
use crate::hooks::config::{MAX_WATCHES, Namespaces, Watched, escaped};
use crate::hooks::filter::Filters;
use crate::kube::{Api, ApiError, ApiPath, NOT_FOUND, ServedKind, is_older};

/// How long to wait before a filter that went past its limits is tried again. A filter that loops takes a whole core
/// while it runs.
const PAUSE_AFTER_OVERRUN: Duration = Duration::from_secs(60);
/// The code of an error that the hook has caused, and not the server.
const UNPROCESSABLE: u16 = 422;

pub enum Report {
    /// All that there is in a scope.
    Listed(Key, BTreeMap<Key, Item>),
    Put(Key, Item),
    Deleted(Key, Item),
    State(WatchState),
}

#[derive(Clone, Default, PartialEq)]
pub struct WatchState {
    /// The kind, as the server spells it.
    pub kind: String,
    pub resource: String,
    pub is_listed: bool,
    pub error: Option<ApiError>,
}

struct Source {
    subscription: Subscription,
    /// Unset for the source that follows the namespaces themselves.
    scope: Option<Key>,
    /// The latest list has every change up to this version. Unset while a list is needed.
    listed_at: Option<String>,
    list_due: Option<Instant>,
    failures: u32,
    list_error: Option<ApiError>,
    stream_error: Option<ApiError>,
}

/// The state of the search for a kind that has not been found.
#[derive(Clone)]
struct KindSearch {
    /// Unset before the first attempt.
    error: Option<ApiError>,
    due: Instant,
}

struct Follower {
    watched: Arc<Watched>,
    api: Api,
    retries: Backoff,
    listener: Listener,
    filters: RefCell<Filters>,
    kind: Result<ServedKind, KindSearch>,
    /// How many times the kind was not found or was lost, since everything was last listed.
    searches: u32,
    /// The empty name stands for all.
    namespaces: BTreeSet<String>,
    /// By subscription.
    sources: HashMap<u64, Source>,
    state: WatchState,
    report: Box<dyn Fn(Report) + Send>,
}

pub fn start(
    watched: Arc<Watched>,
    hub: &Hub,
    filters: Filters,
    cancel: Cancel,
    report: Box<dyn Fn(Report) + Send>,
) -> io::Result<()> {
    let mut follower = Follower {
        watched: watched.clone(),
        api: hub.api.clone().until(cancel.clone()),
        retries: hub.retries,
        listener: hub.listener(),
        filters: filters.into(),
        kind: Err(KindSearch { error: None, due: Instant::now() }),
        searches: 0,
        namespaces: BTreeSet::new(),
        sources: HashMap::new(),
        state: WatchState::default(),
        report,
    };
    match &watched.namespaces {
        Namespaces::Named(names) => follower.namespaces = or_any(names).cloned().collect(),
        Namespaces::Labelled(labels) => {
            follower.subscribe(ApiPath::of::<Namespace>().selecting(labels, ""), None)
        }
    }
    spawn_named("hook-watch", move || follower.run(&cancel))
}

impl Follower {
    fn run(mut self, cancel: &Cancel) {
        let news = self.listener.news.clone();
        let mut alarm = at(Instant::now());
        while !cancel.is_cancelled() {
            let must_catch_up = select! {
                recv(news) -> it => it.is_ok_and(|(id, news)| self.note(id, news, cancel)),
                recv(alarm) -> _ => true,
                recv(cancel.signal()) -> _ => false,
            };
            if must_catch_up {
                alarm = self.catch_up().map_or_else(never, at);
            }
        }
    }

    /// Returns whether [`Self::catch_up`] must follow. The change of an object usually needs nothing more.
    fn note(&mut self, id: u64, news: News, cancel: &Cancel) -> bool {
        let Some(source) = self.sources.get_mut(&id) else { return false };
        match news {
            News::Opened => {
                source.listed_at = None;
                source.list_due = Some(Instant::now());
            }
            News::Resumed => source.stream_error = None,
            News::Interrupted(error) if error.is(NOT_FOUND) && source.scope.is_some() => {
                self.lose_kind(error)
            }
            News::Interrupted(error) => source.stream_error = Some(error),
            News::Missed => {
                let path = source.subscription.path.clone();
                let scope = source.scope.clone();
                cancel.sleep(self.retries.after(source.stream_error.is_some().into()));
                self.sources.remove(&id);
                self.subscribe(path, scope);
            }
            News::Changed { object, is_deleted, .. } => {
                let is_later = |head: &Head| {
                    let version = &*head.metadata.resource_version;
                    source.listed_at.as_deref().is_some_and(|it| it != version && !is_older(version, it))
                };
                let Some(head) = serde_json::from_str(&object).ok().filter(is_later) else { return false };
                if let (Some(_), Ok(kind)) = (&source.scope, &self.kind) {
                    let (key, item) = head.item(&object, kind, &self.watched, self.filters.get_mut());
                    // Another list is scheduled, since the fault may not be the filter's, and nothing else would try
                    // the object again.
                    let must_retry = item.filter_error().is_some() && self.filters.get_mut().is_down();
                    if must_retry {
                        source.list_due.get_or_insert(Instant::now() + PAUSE_AFTER_OVERRUN);
                    }
                    (self.report)(if is_deleted {
                        Report::Deleted(key, item)
                    } else {
                        Report::Put(key, item)
                    });
                    return must_retry;
                }
                match String::from(head.metadata.name) {
                    name if is_deleted => self.leave(&name),
                    name => return self.namespaces.insert(name),
                }
            }
        }
        true
    }

    /// Does what is due, and returns when more will be.
    fn catch_up(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if self.kind.as_ref().is_err_and(|search| search.due <= now) {
            match self.find_kind() {
                Ok(kind) => self.kind = Ok(kind),
                Err(error) => self.lose_kind(error),
            }
        }
        let due = self.sources.iter().filter(|(_, source)| source.list_due.is_some_and(|due| due <= now));
        let due: Vec<_> = due.map(|(id, _)| *id).collect();
        for id in due {
            self.list(id);
        }
        let has_all = self.subscribe_to_scopes();
        self.report_state(has_all);
        let lists = self.sources.values().filter_map(|source| source.list_due);
        lists.chain(self.kind.as_ref().err().map(|search| search.due)).min()
    }

    fn find_kind(&self) -> Result<ServedKind, ApiError> {
        let kind = self.api.find_kind(self.watched.api_version.as_deref(), &self.watched.kind)?;
        match kind.is_namespaced || self.namespaces.contains("") {
            true => Ok(kind),
            false => {
                Err(own_error(format!("a {} is in no namespace; remove the namespace selector", kind.name)))
            }
        }
    }

    /// Schedules a new search for the kind, which may return in another version. Its objects are kept, so that the
    /// next list can be compared with them.
    fn lose_kind(&mut self, error: ApiError) {
        self.searches = self.searches.saturating_add(1);
        let due = Instant::now() + self.retries.after(self.searches);
        self.kind = Err(KindSearch { error: Some(error), due });
        self.sources.retain(|_, source| source.scope.is_none());
    }

    fn subscribe(&mut self, path: ApiPath, scope: Option<Key>) {
        let subscription = self.listener.subscribe(path);
        let source = Source {
            subscription,
            scope,
            listed_at: None,
            list_due: None,
            failures: 0,
            list_error: None,
            stream_error: None,
        };
        self.sources.insert(source.subscription.id, source);
    }

    /// Subscribes to the scopes that are not followed yet. Returns whether they all fit within [`MAX_WATCHES`].
    fn subscribe_to_scopes(&mut self) -> bool {
        let Ok(ServedKind { path, .. }) = self.kind.clone() else { return true };
        let watched = self.watched.clone();
        let followed: BTreeSet<_> =
            self.sources.values().filter_map(|source| source.scope.as_ref()).collect();
        let wanted = self.namespaces.iter().flat_map(|namespace| {
            or_any(&watched.names).map(|name| Key { namespace: (**namespace).into(), name: (**name).into() })
        });
        let mut new = wanted.filter(|scope| !followed.contains(scope));
        let admitted = Vec::from_iter(new.by_ref().take(MAX_WATCHES - followed.len()));
        let has_all = new.next().is_none();
        for scope in admitted {
            let name = (!scope.name.is_empty()).then(|| format!("metadata.name={}", escaped(&scope.name)));
            let fields =
                Vec::from_iter(name.iter().chain([&watched.fields]).filter(|it| !it.is_empty()).cloned());
            let path = path.clone().within(&scope.namespace).selecting(&watched.labels, &fields.join(","));
            self.subscribe(path, Some(scope));
        }
        has_all
    }

    fn leave(&mut self, namespace: &str) {
        self.namespaces.remove(namespace);
        self.sources.retain(|_, source| source.scope.as_ref().is_none_or(|it| *it.namespace != *namespace));
        (self.report)(Report::Listed(Key { namespace: namespace.into(), name: "".into() }, BTreeMap::new()));
    }

    fn report_state(&mut self, has_all: bool) {
        let errors = self.sources.values().flat_map(|it| it.list_error.iter().chain(&it.stream_error));
        let search_error = self.kind.as_ref().err().and_then(|search| search.error.as_ref());
        let too_many = (!has_all)
            .then(|| own_error(format!("it needs over {MAX_WATCHES} watches; select fewer namespaces")));
        let state = WatchState {
            kind: self.kind.as_ref().map_or(&self.state.kind, |kind| &kind.name).clone(),
            resource: self.kind.as_ref().map(|kind| kind.resource.clone()).unwrap_or_default(),
            is_listed: has_all && self.kind.is_ok() && self.sources.values().all(|it| it.listed_at.is_some()),
            error: search_error.or(errors.min_by_key(|error| &error.message)).cloned().or(too_many),
        };
        if state.is_listed {
            self.searches = 0;
        }
        if state != self.state {
            self.state = state.clone();
            (self.report)(Report::State(state));
        }
    }
}

/// The names, or if there are none the empty name, which matches any.
fn or_any(names: &BTreeSet<String>) -> impl Iterator<Item = &String> {
    static ANY: String = String::new();
    names.iter().chain(names.is_empty().then_some(&ANY))
}

fn own_error(message: String) -> ApiError {
    ApiError { code: Some(UNPROCESSABLE), message }
}
