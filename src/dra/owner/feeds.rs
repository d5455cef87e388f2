//! Feeds the allocator from the watches, and from the lists that overtake them.

use std::collections::BTreeMap;
use std::io;

use crossbeam_channel::Sender;
use k8s_openapi::api::resource::v1 as kinds;

use super::{Link, Message, Owner};
use crate::base::threads::tell;
use crate::dra::allocation::TaintRule;
use crate::dra::cache::{Edit, Feed, Stamped, Verdict, WatchedClaim};
use crate::dra::classes::Naming;
use crate::dra::lists::{self, ClassItem, Kind, Listed, Lister, SliceItem};
use crate::dra::{ClassNames, NO_CLUSTER, Update};
use crate::kube::{ApiError, ApiPath, Change, Cluster};
use crate::rpc::Failure;

#[derive(Default)]
pub struct Feeds {
    pub slices: Feed,
    pub classes: Feed,
    taint_rules: Feed,
    /// The DeviceClasses, by name.
    namings: BTreeMap<String, Naming>,
    pub class_names: ClassNames,
    taint_rules_at: RulesAt,
    follows_templates: bool,
}

/// Where the server has DeviceTaintRules. That is only asked once there are slices, so a machine without DRA has no
/// thread for them.
#[derive(Default, PartialEq)]
enum RulesAt {
    #[default]
    Unknown,
    Nowhere,
    Path(ApiPath),
}

/// Has the changes to the membership, the slices, the classes and the resource claims sent to the owner.
pub fn follow_cluster(cluster: &Cluster, link: &Link) -> io::Result<()> {
    let owner = link.clone();
    cluster.follow_membership(move |membership| owner.tell(Message::Membership(membership)));

    let owner = link.clone();
    let node = cluster.node_name.clone();
    let read = move |json: &str| lists::read_slice(json, &node);
    cluster.watch(ApiPath::of::<kinds::ResourceSlice>(), read, move |it| owner.tell(Message::Slices(it)))?;

    let owner = link.clone();
    let path = ApiPath::of::<kinds::DeviceClass>();
    cluster.watch(path, lists::read_class, move |it| owner.tell(Message::Classes(it)))?;

    let owner = link.clone();
    let node = cluster.node_name.clone();
    let read = move |json: &str| WatchedClaim::read(json, &node);
    cluster.watch(ApiPath::of::<kinds::ResourceClaim>(), read, move |it| owner.tell(Message::Claims(it)))
}

impl Owner {
    /// The kinds whose watches deliver nothing now. They have to be listed before each allocation.
    pub(super) fn unsynced(&self) -> Vec<Kind> {
        let is_synced = |kind: &Kind| match kind {
            Kind::Slices => self.feeds.slices.progress.is_synced(),
            Kind::Classes => self.feeds.classes.progress.is_synced(),
            Kind::TaintRules => {
                self.feeds.taint_rules_at == RulesAt::Nowhere || self.feeds.taint_rules.progress.is_synced()
            }
            Kind::Claims => self.claims.progress.is_synced(),
        };
        Kind::ALL.into_iter().filter(|kind| !is_synced(kind)).collect()
    }

    pub(super) fn epoch(&self, kind: Kind) -> u64 {
        match kind {
            Kind::Slices => self.feeds.slices.progress.epoch(),
            Kind::Classes => self.feeds.classes.progress.epoch(),
            Kind::TaintRules => self.feeds.taint_rules.progress.epoch(),
            Kind::Claims => self.claims.progress.epoch(),
        }
    }

    pub(super) fn note_list(&mut self, listed: Listed) -> Verdict {
        match listed {
            Listed::Slices(list) => {
                let (verdict, edits) = self.feeds.slices.take_list(list);
                self.edit_slices(edits);
                verdict
            }
            Listed::Classes(list) => {
                let (verdict, edits) = self.feeds.classes.take_list(list);
                self.edit_classes(edits);
                verdict
            }
            Listed::TaintRules(list) => {
                let (verdict, edits) = self.feeds.taint_rules.take_list(list);
                self.edit_taint_rules(edits);
                verdict
            }
            Listed::Claims(list) => self.note_claim_list(list),
        }
    }

    pub(super) fn note_slices(&mut self, change: Change<Stamped<SliceItem>>) {
        let has_resumed = matches!(change, Change::Resumed);
        let was_synced = self.feeds.slices.progress.is_synced();
        let was_empty = self.feeds.slices.is_empty();
        let edits = self.feeds.slices.take_change(change);
        self.edit_slices(edits);
        // A server can only gain or lose a kind by a restart, which ends the stream.
        if !self.feeds.slices.is_empty() && (has_resumed || was_empty) {
            self.look_for_taint_rules();
        }
        if !was_synced && self.feeds.slices.progress.is_synced() {
            self.hint_at_retry();
        }
    }

    fn edit_slices(&mut self, edits: Vec<Edit<SliceItem>>) {
        for edit in edits {
            match edit {
                Edit::Replace(items) => {
                    let (all, local): (Vec<_>, Vec<_>) = items.into_iter().unzip();
                    self.allocator.replace_slices(all);
                    self.replace_local_slices(local.into_iter().flatten());
                }
                Edit::Put((slice, local)) => {
                    self.set_local_slice(slice.name(), local);
                    self.allocator.put_slice(slice);
                }
                Edit::Remove(name) => {
                    self.set_local_slice(&name, None);
                    self.allocator.remove_slice(&name);
                }
            }
            self.review_line();
        }
    }

    pub(super) fn note_classes(&mut self, change: Change<Stamped<ClassItem>>) {
        let edits = self.feeds.classes.take_change(change);
        self.edit_classes(edits);
    }

    fn edit_classes(&mut self, edits: Vec<Edit<ClassItem>>) {
        if edits.is_empty() {
            return;
        }
        for edit in edits {
            match edit {
                Edit::Replace(items) => {
                    let (classes, namings): (Vec<_>, Vec<_>) = items.into_iter().unzip();
                    self.feeds.namings = namings.into_iter().map(|it| (it.name().to_owned(), it)).collect();
                    self.allocator.replace_classes(classes);
                }
                Edit::Put((class, naming)) => {
                    self.feeds.namings.insert(naming.name().to_owned(), naming);
                    self.allocator.put_class(class);
                }
                Edit::Remove(name) => {
                    self.feeds.namings.remove(&name);
                    self.allocator.remove_class(&name);
                }
            }
        }
        let names = ClassNames::new(self.feeds.namings.values());
        if names != self.feeds.class_names {
            self.feeds.class_names = names.clone();
            tell(&self.peers.updates, Update::Classes(names));
        }
        self.review_line();
    }

    pub(super) fn look_for_class(&self, name: String, reply: Sender<Result<bool, Failure>>) {
        let Some(cluster) = self.peers.cluster.clone() else {
            return tell(&reply, Err(Failure::lasting(NO_CLUSTER)));
        };
        let owner = self.link();
        let look = move || {
            Lister { cluster: &cluster, owner: &owner, needed_classes: Default::default() }
                .catch_up(Kind::Classes)?;
            owner.ask(|reply| Message::HasClass(name, reply))
        };
        self.peers.pool.run(look, move |found| tell(&reply, ApiError::flatten(found).map_err(Failure::from)));
    }

    /// If this fails, the next allocation looks again.
    fn look_for_taint_rules(&self) {
        let Some(cluster) = self.peers.cluster.clone() else { return };
        let owner = self.link();
        self.peers.pool.run(
            move || lists::find_taint_rules(&cluster.api),
            move |found| {
                if let Ok(Ok(path)) = found {
                    owner.tell(Message::FoundTaintRules(path));
                }
            },
        );
    }

    /// A watch that has been started goes on even if the kind vanishes, and then reports that there are no rules.
    pub(super) fn follow_taint_rules(&mut self, path: Option<ApiPath>) {
        let Some(cluster) = &self.peers.cluster else { return };
        match (path, &self.feeds.taint_rules_at) {
            (None, RulesAt::Unknown) => self.feeds.taint_rules_at = RulesAt::Nowhere,
            (None, _) => {}
            (Some(path), RulesAt::Path(followed)) if path == *followed => {}
            (Some(path), _) => {
                let owner = self.link();
                let source = path.clone();
                let deliver = move |change| owner.tell(Message::TaintRules(source.clone(), Box::new(change)));
                self.feeds.taint_rules_at = match cluster.watch(path.clone(), lists::read_taint_rule, deliver)
                {
                    Ok(()) => RulesAt::Path(path),
                    Err(cause) => {
                        log::warn!("cannot follow the devicetaintrules yet: {cause}");
                        RulesAt::Unknown
                    }
                };
            }
        }
    }

    pub(super) fn note_taint_rules(&mut self, source: ApiPath, change: Change<Stamped<TaintRule>>) {
        if self.feeds.taint_rules_at == RulesAt::Path(source) {
            let edits = self.feeds.taint_rules.take_change(change);
            self.edit_taint_rules(edits);
        }
    }

    fn edit_taint_rules(&mut self, edits: Vec<Edit<TaintRule>>) {
        for edit in edits {
            match edit {
                Edit::Replace(rules) => self.allocator.replace_taint_rules(rules),
                Edit::Put(rule) => self.allocator.put_taint_rule(rule),
                Edit::Remove(name) => self.allocator.remove_taint_rule(&name),
            }
            self.review_line();
        }
    }

    /// The templates are only followed once a request has had to wait for one. Nothing of them is kept.
    pub(super) fn follow_templates(&mut self) {
        let Some(cluster) = self.peers.cluster.as_ref().filter(|_| !self.feeds.follows_templates) else {
            return;
        };
        let updates = self.peers.updates.clone();
        let deliver = move |change| {
            if matches!(change, Change::Listed(_) | Change::Put(())) {
                tell(&updates, Update::RetryHint);
            }
        };
        // Without the watch, the request still tries again from time to time.
        let watch = cluster.watch(ApiPath::of::<kinds::ResourceClaimTemplate>(), |_: &str| Ok(()), deliver);
        self.feeds.follows_templates = watch.is_ok();
    }

    pub(super) fn hint_at_retry(&self) {
        tell(&self.peers.updates, Update::RetryHint);
    }
}
