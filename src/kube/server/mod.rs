//! The built-in API server: the part of the Kubernetes API that node plugins use, served from the daemon's store.
//!
//! One owner thread has the objects. A request is worked on by the thread that brings it, which is a connection's or,
//! for the daemon's own requests, the caller's.

mod accounts;
mod body;
mod connection;
mod core;
mod deletes;
mod discovery;
mod error;
mod identity;
mod kinds;
mod listener;
mod manifests;
mod node;
mod object;
mod owner;
mod patch;
mod reads;
mod record;
mod request;
mod rules;
mod schema;
mod selection;
mod storage;
mod tables;
mod unserved;
mod v1beta1;
mod watch;
mod watchers;
mod writes;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crossbeam_channel::{Sender, bounded, unbounded};

use self::core::Core;
use super::publish::Notice;
use super::{INVALID, Node};
use crate::base::text::clipped;
use crate::base::threads::{NoAnswer, Pool, Probe, Quota, Share, ask, spawn_named, tell};
use crate::store::Store;
use crate::views::ApiView;
use kinds::DRA_GROUP;
use owner::{Message, Owner, Report};
use request::Route;

pub use accounts::{Account, Accounts, Rule};
pub use error::Refusal;
pub use kinds::Kind;
pub use listener::{Contact, Listener, Port, kubeconfig_path};
pub use manifests::Manifest;
pub use node::FIXED_NAMESPACES;
pub use object::Key;
pub(super) use owner::Storing;
pub use record::{Stored, keep_prepared_claims};
pub use request::{BINARY, Reply, Request};
pub use rules::CheckSelector;
pub use selection::LabelSelector;
pub use storage::{CopyListener, Storage};
pub use tables::columns;

/// The release of Kubernetes whose API this is. Drivers choose features by it.
const VERSION: &str = "v1.36.0+nodeplug";
/// The limit on the watches of all clients together.
const MAX_WATCHES: usize = 256;

/// What the server takes from the rest of the daemon.
pub struct Peers {
    pub node: Node,
    pub store: Store,
    /// Without it, there are no storage objects.
    pub storage: Option<Arc<dyn Storage>>,
    pub check_selector: CheckSelector,
}

/// A handle on the server. Its requests block.
#[derive(Clone)]
pub struct Server {
    owner: Sender<Message>,
    shared: Arc<Shared>,
    /// Of the writes that are made through this handle.
    storing: Storing,
}

struct Shared {
    url: String,
    node_name: Arc<str>,
    storage: Option<Arc<dyn Storage>>,
    /// A bit for each storage kind of which the server has copies.
    followed_kinds: AtomicU32,
    storage_writer: Pool,
    namespace_emptier: Pool,
    check_selector: CheckSelector,
    watches: Quota,
    has_had_a_client: AtomicBool,
}

impl Server {
    pub fn start(port: &Port, Stored(stored): Stored, peers: Peers) -> io::Result<Self> {
        // Versions start from the clock. So they keep rising over restarts and restores, although those of the objects
        // that are not stored are forgotten.
        let version = jiff::Timestamp::now().as_microsecond().try_into().unwrap_or(1);
        let node_name: Arc<str> = peers.node.name.into();
        let objects = node::with_fixed_objects(stored, &node_name, port.origin(), version);
        let half_deleted = objects.iter().filter(|it| it.key.kind == Kind::Namespace && it.is_being_deleted);
        let half_deleted: Vec<_> = half_deleted.map(|namespace| namespace.key.name().to_owned()).collect();

        let owner =
            Owner::new(Core::new(objects, version), peers.store, node_name.clone(), peers.node.labels);
        let (inbox, messages) = unbounded();
        spawn_named("api", move || owner.run(&messages))?;
        let shared = Shared {
            url: port.url(),
            node_name,
            storage: peers.storage,
            followed_kinds: AtomicU32::default(),
            storage_writer: Pool::new("api-pool", 1),
            namespace_emptier: Pool::new("api-pool", 1),
            check_selector: peers.check_selector,
            watches: Quota::new(MAX_WATCHES),
            has_had_a_client: false.into(),
        };
        let server = Self { owner: inbox, shared: shared.into(), storing: Storing::AtOnce };
        for namespace in half_deleted {
            server.empty_namespace_later(namespace);
        }
        Ok(server)
    }

    pub(super) fn storing(self, storing: Storing) -> Self {
        Self { storing, ..self }
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    pub fn node_name(&self) -> &Arc<str> {
        &self.shared.node_name
    }

    pub fn probe(&self) -> Probe {
        Probe::new("api", &self.owner, Message::Report)
    }

    pub fn view(&self) -> Result<ApiView, NoAnswer> {
        let Report { problems, unserved } = ask("api", &self.owner, Message::Report)?;
        Ok(ApiView { server: self.url().to_owned(), node: self.node_name().to_string(), problems, unserved })
    }

    pub(super) fn notify(&self, notice: Notice) {
        tell(&self.owner, Message::Notice(notice));
    }

    pub fn answer(&self, request: &Request) -> Reply {
        self.shared.has_had_a_client.fetch_or(request.client.is_some(), SeqCst);
        self.route(request).unwrap_or_else(Reply::from)
    }

    /// Whether another program has made a request with a valid token.
    pub fn has_had_a_client(&self) -> bool {
        self.shared.has_had_a_client.load(SeqCst)
    }

    fn route(&self, request: &Request) -> Result<Reply, Refusal> {
        let Some(route) = Route::parse(request.path) else {
            let page = discovery::page(request.path).filter(|_| request.method == "GET");
            return page
                .ok_or_else(|| self.not_served(request, &format!("{} {}", request.method, request.path)));
        };
        let verb = request.verb(!route.name.is_empty());
        if let Some(account) = request.account {
            account.authorize(request, &route, verb).inspect_err(|_| {
                self.note_refusal(request, &format!("{verb} {}, which its roles forbid", route.describe()));
            })?;
        }
        let Some(target) = route.target(verb) else {
            // The drivers' library repeats each request for a missing object in this older version.
            let is_repeat = route.group == DRA_GROUP && route.version == "v1beta1" && !route.name.is_empty();
            let wish = format!("{verb} {}", route.describe());
            return Err(if is_repeat { Refusal::not_served() } else { self.not_served(request, &wish) });
        };
        if request.content_type == patch::SERVER_SIDE_APPLY {
            self.note_refusal(request, &format!("server-side apply of {}", route.describe()));
        }
        if target.kind.is_storage() {
            self.catch_up_with_storage(target.kind)?;
        } else if target.kind.describes_this_node() {
            self.flush();
        }
        let is_about_slices = target.kind == Kind::ResourceSlice;
        let reply = match verb {
            "get" => self.get(request, &target),
            "list" => self.list(request, &target),
            "watch" => self.watch(request, target),
            "create" => self.create(request, &target),
            "update" => self.update(request, &target),
            "patch" => self.patch(request, &target),
            "delete" => self.delete(request, &target),
            _ => self.delete_collection(request, &target),
        };
        // A driver whose slices are invalid keeps running, and only seems to have no devices.
        reply.inspect_err(|refusal| {
            if is_about_slices && refusal.code == INVALID && matches!(verb, "create" | "update") {
                self.note_refusal(request, &format!("{verb} {} ({})", route.describe(), refusal.faults()));
            }
        })
    }

    fn not_served(&self, request: &Request, wish: &str) -> Refusal {
        self.note_refusal(request, wish);
        Refusal::not_served()
    }

    /// Has `status` show what a client has asked for in vain. The daemon reports its own failures elsewhere.
    fn note_refusal(&self, request: &Request, wish: &str) {
        if let Some(client) = request.client {
            tell(&self.owner, Message::Unserved(client.to_owned(), clipped(wish)));
        }
    }

    fn ask<T>(&self, question: impl FnOnce(Sender<T>) -> Message) -> Result<T, Refusal> {
        Ok(ask("api", &self.owner, question)?)
    }

    /// Returns once the Node is up to date, and all that the owner has been sent can be seen.
    fn flush(&self) {
        let (done, flushed) = bounded(0);
        tell(&self.owner, Message::Flush(done));
        let _ = flushed.recv();
    }

    fn take_watch_turn(&self) -> Result<Share, Refusal> {
        let too_many =
            || Refusal::too_many(format!("the daemon serves up to {MAX_WATCHES} watches; end some"));
        self.shared.watches.take(1).ok_or_else(too_many)
    }
}
