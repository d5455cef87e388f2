//! Shares one stream from the API server among all who follow the same collection.
//!
//! Invariant: a subscriber that lists after `Opened` gets every later change, until the next `Opened` or `Missed`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::base::threads::{
    Backoff, Cancel, CancelOnDrop, Quota, Share, Streak, TaskFailed, spawn_named, tell,
};
use crate::kube::{Api, ApiError, ApiPath, Change, GONE, NOT_FOUND};

/// The limit on the changes that wait for one listener.
const MAX_UNREAD_BYTES: usize = 32 << 20;

pub enum News {
    /// What happened before this has to be learnt from a list.
    Opened,
    Changed {
        object: Arc<str>,
        is_deleted: bool,
        _room: Share,
    },
    Interrupted(ApiError),
    Resumed,
    /// The listener has fallen behind, so its subscription has ended.
    Missed,
}

enum Order {
    Join(ApiPath, u64, Subscriber),
    Leave(ApiPath, u64),
    /// A change from a feed, with that feed's serial number.
    Broadcast(Arc<ApiPath>, u64, Change<Arc<str>>),
}

#[derive(Clone)]
struct Subscriber {
    /// Each piece of news comes with its subscription's ID.
    news: Sender<(u64, News)>,
    room: Quota,
}

#[derive(Clone)]
pub struct Hub {
    pub api: Api,
    pub retries: Backoff,
    orders: Sender<Order>,
}

/// One thread's end of all its subscriptions.
pub struct Listener {
    pub news: Receiver<(u64, News)>,
    subscriber: Subscriber,
    orders: Sender<Order>,
}

pub struct Subscription {
    pub id: u64,
    pub path: ApiPath,
    orders: Sender<Order>,
}

struct Feed {
    serial: u64,
    subscribers: HashMap<u64, Subscriber>,
    is_open: bool,
    error: Option<ApiError>,
    _wanted: CancelOnDrop,
}

impl Hub {
    pub fn start(api: Api, retries: Backoff) -> io::Result<Self> {
        let (orders, inbox) = unbounded();
        let hub = Self { api, retries, orders };
        let owner = hub.clone();
        spawn_named("watch-hub", move || owner.run(&inbox))?;
        Ok(hub)
    }

    pub fn listener(&self) -> Listener {
        let (sender, news) = unbounded();
        let subscriber = Subscriber { news: sender, room: Quota::new(MAX_UNREAD_BYTES) };
        Listener { news, subscriber, orders: self.orders.clone() }
    }

    fn run(&self, inbox: &Receiver<Order>) {
        let mut feeds = HashMap::<ApiPath, Feed>::new();
        for order in inbox {
            match order {
                Order::Join(path, id, subscriber) => {
                    match feeds.remove(&path).map_or_else(|| self.open(path.clone(), id), Ok) {
                        Ok(feed) => {
                            feeds.insert(path, feed.with(id, subscriber));
                        }
                        Err(cause) => {
                            let error = ApiError::unanswered(TaskFailed::NoThread(cause));
                            tell(&subscriber.news, (id, News::Interrupted(error)));
                            tell(&subscriber.news, (id, News::Missed));
                        }
                    }
                }
                Order::Leave(path, id) => {
                    let Some(feed) = feeds.get_mut(&path) else { continue };
                    feed.subscribers.remove(&id);
                    if feed.subscribers.is_empty() {
                        feeds.remove(&path);
                    }
                }
                Order::Broadcast(path, serial, change) => {
                    if let Some(feed) = feeds.get_mut(&*path).filter(|feed| feed.serial == serial) {
                        feed.broadcast(&change);
                    }
                }
            }
        }
    }

    fn open(&self, path: ApiPath, serial: u64) -> io::Result<Feed> {
        let hub = self.clone();
        let path = Arc::new(path);
        let (wanted, cancel) = Cancel::pair();
        spawn_named("hook-feed", move || hub.run_feed(&path, serial, &cancel))?;
        Ok(Feed { serial, subscribers: HashMap::new(), is_open: false, error: None, _wanted: wanted })
    }

    /// Follows the collection until it is cancelled. An empty `Listed` marks each start from a new version.
    fn run_feed(&self, path: &Arc<ApiPath>, serial: u64, cancel: &Cancel) {
        let api = self.api.clone().until(cancel.clone());
        let broadcast = |change| tell(&self.orders, Order::Broadcast(path.clone(), serial, change));
        let follow = |version: &mut Option<String>, was_away: bool| {
            let version = match version {
                // A server that is back from a backup would stay silent until it reaches our version.
                Some(version) if !(was_away && api.is_behind(path, version)?) => version,
                _ => {
                    *version = None;
                    let version = version.insert(api.current_version(path)?);
                    broadcast(Change::Listed(Vec::new()));
                    version
                }
            };
            api.stream(path, version, |object: &str| Ok(object.into()), broadcast)
        };
        let mut version = None;
        let mut was_away = false;
        let mut attempts = Streak::default();
        while !cancel.is_cancelled() {
            let began = Instant::now();
            let error = follow(&mut version, was_away).err();
            was_away = error.is_some();
            if let Some(error) = error {
                if error.is(GONE) || error.is(NOT_FOUND) {
                    version = None;
                }
                if !error.is(GONE) {
                    broadcast(Change::Interrupted(error));
                }
            }
            cancel.sleep(attempts.next_scattered_wait(self.retries, began));
        }
    }
}

impl Feed {
    fn with(mut self, id: u64, subscriber: Subscriber) -> Self {
        if self.is_open {
            tell(&subscriber.news, (id, News::Opened));
        }
        if let Some(error) = &self.error {
            tell(&subscriber.news, (id, News::Interrupted(error.clone())));
        }
        self.subscribers.insert(id, subscriber);
        self
    }

    fn broadcast(&mut self, change: &Change<Arc<str>>) {
        self.is_open |= matches!(change, Change::Listed(_));
        self.error = if let Change::Interrupted(error) = change { Some(error.clone()) } else { None };
        self.subscribers.retain(|id, subscriber| {
            let news = match change {
                Change::Listed(_) => News::Opened,
                Change::Interrupted(error) => News::Interrupted(error.clone()),
                Change::Resumed => News::Resumed,
                Change::Put(object) | Change::Deleted(object) => {
                    let is_deleted = matches!(change, Change::Deleted(_));
                    let changed = |_room| News::Changed { object: object.clone(), is_deleted, _room };
                    subscriber.room.take(object.len()).map_or(News::Missed, changed)
                }
            };
            let goes_on = !matches!(news, News::Missed);
            tell(&subscriber.news, (*id, news));
            goes_on
        });
    }
}

impl Listener {
    pub fn subscribe(&self, path: ApiPath) -> Subscription {
        let id = fastrand::u64(..);
        tell(&self.orders, Order::Join(path.clone(), id, self.subscriber.clone()));
        Subscription { id, path, orders: self.orders.clone() }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        tell(&self.orders, Order::Leave(std::mem::take(&mut self.path), self.id));
    }
}
