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

/// Of the changes that wait for one listener.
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
    Join(ApiPath, u64, Outlet),
    Leave(ApiPath, u64),
    /// With its feed's serial number.
    Spread(Arc<ApiPath>, u64, Change<Arc<str>>),
}

#[derive(Clone)]
struct Outlet {
    /// With the subscription's ID.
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
    outlet: Outlet,
    orders: Sender<Order>,
}

pub struct Subscription {
    pub id: u64,
    pub place: ApiPath,
    orders: Sender<Order>,
}

struct Feed {
    serial: u64,
    subscribers: HashMap<u64, Outlet>,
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
        let outlet = Outlet { news: sender, room: Quota::new(MAX_UNREAD_BYTES) };
        Listener { news, outlet, orders: self.orders.clone() }
    }

    fn run(&self, inbox: &Receiver<Order>) {
        let mut feeds = HashMap::<ApiPath, Feed>::new();
        for order in inbox {
            match order {
                Order::Join(place, id, outlet) => {
                    match feeds.remove(&place).map_or_else(|| self.open(place.clone(), id), Ok) {
                        Ok(feed) => drop(feeds.insert(place, feed.with(id, outlet))),
                        Err(cause) => {
                            let error = ApiError::unanswered(TaskFailed::NoThread(cause));
                            tell(&outlet.news, (id, News::Interrupted(error)));
                            tell(&outlet.news, (id, News::Missed));
                        }
                    }
                }
                Order::Leave(place, id) => {
                    let Some(feed) = feeds.get_mut(&place) else { continue };
                    feed.subscribers.remove(&id);
                    if feed.subscribers.is_empty() {
                        feeds.remove(&place);
                    }
                }
                Order::Spread(place, serial, change) => {
                    if let Some(feed) = feeds.get_mut(&*place).filter(|feed| feed.serial == serial) {
                        feed.spread(&change);
                    }
                }
            }
        }
    }

    fn open(&self, place: ApiPath, serial: u64) -> io::Result<Feed> {
        let (hub, place, (wanted, cancel)) = (self.clone(), Arc::new(place), Cancel::pair());
        spawn_named("hook-feed", move || hub.pump(&place, serial, &cancel))?;
        Ok(Feed { serial, subscribers: HashMap::new(), is_open: false, error: None, _wanted: wanted })
    }

    /// An empty `Listed` marks each new start.
    fn pump(&self, place: &Arc<ApiPath>, serial: u64, cancel: &Cancel) {
        let api = self.api.clone().until(cancel.clone());
        let spread = |change| tell(&self.orders, Order::Spread(place.clone(), serial, change));
        let follow = |version: &mut Option<String>, was_away: bool| {
            let version = match version {
                // A server that is back from a backup would wait in silence to come as far as our version.
                Some(version) if !(was_away && api.is_behind(place, version)?) => version,
                _ => {
                    *version = None;
                    let version = version.insert(api.current_version(place)?);
                    spread(Change::Listed(Vec::new()));
                    version
                }
            };
            api.stream(place, version, |object: &str| Ok(object.into()), spread)
        };
        let (mut version, mut was_away, mut attempts) = (None, false, Streak::default());
        while !cancel.is_cancelled() {
            let began = Instant::now();
            let error = follow(&mut version, was_away).err();
            was_away = error.is_some();
            version.take_if(|_| error.as_ref().is_some_and(|it| it.is(GONE) || it.is(NOT_FOUND)));
            error.filter(|it| !it.is(GONE)).map(Change::Interrupted).into_iter().for_each(spread);
            cancel.sleep(attempts.next_scattered_wait(self.retries, began));
        }
    }
}

impl Feed {
    fn with(mut self, id: u64, outlet: Outlet) -> Self {
        let so_far = [self.is_open.then_some(News::Opened), self.error.clone().map(News::Interrupted)];
        so_far.into_iter().flatten().for_each(|news| tell(&outlet.news, (id, news)));
        self.subscribers.insert(id, outlet);
        self
    }

    fn spread(&mut self, change: &Change<Arc<str>>) {
        self.is_open |= matches!(change, Change::Listed(_));
        self.error = if let Change::Interrupted(error) = change { Some(error.clone()) } else { None };
        self.subscribers.retain(|id, outlet| {
            let news = match change {
                Change::Listed(_) => News::Opened,
                Change::Interrupted(error) => News::Interrupted(error.clone()),
                Change::Resumed => News::Resumed,
                Change::Put(object) | Change::Deleted(object) => {
                    let is_deleted = matches!(change, Change::Deleted(_));
                    let changed = |_room| News::Changed { object: object.clone(), is_deleted, _room };
                    outlet.room.take(object.len()).map_or(News::Missed, changed)
                }
            };
            let goes_on = !matches!(news, News::Missed);
            tell(&outlet.news, (*id, news));
            goes_on
        });
    }
}

impl Listener {
    pub fn subscribe(&self, place: ApiPath) -> Subscription {
        let id = fastrand::u64(..);
        tell(&self.orders, Order::Join(place.clone(), id, self.outlet.clone()));
        Subscription { id, place, orders: self.orders.clone() }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        tell(&self.orders, Order::Leave(std::mem::take(&mut self.place), self.id));
    }
}
