//! Brings the owner's copies up to date with fresh lists, where the watches may be behind. This blocks.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1 as kinds;
use serde_json::value::RawValue;

use super::allocation::{self, TaintRule};
use super::cache::{FreshList, Stamped, Verdict, WatchedClaim, version_from};
use super::classes::Naming;
use super::driver::Slice;
use super::owner::{Link, Message};
use crate::kube::{Api, ApiError, ApiPath, Cluster, MAX_ATTEMPTS, NOT_FOUND};

const FORBIDDEN: u16 = 403;
/// The versions in which a server may have DeviceTaintRules, newest first.
const TAINT_RULE_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1alpha3"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Slices,
    Classes,
    TaintRules,
    Claims,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Slices, Self::Classes, Self::TaintRules, Self::Claims];
}

/// A ResourceSlice for the allocator and, if it names this node, for its driver's state.
pub type SliceItem = (allocation::Slice, Option<Slice>);
pub type ClassItem = (allocation::Class, Naming);

pub enum Listed {
    Slices(FreshList<Stamped<SliceItem>>),
    Classes(FreshList<Stamped<ClassItem>>),
    TaintRules(FreshList<Stamped<TaintRule>>),
    Claims(FreshList<WatchedClaim>),
}

pub fn read_slice(json: &str, node: &str) -> serde_json::Result<Stamped<SliceItem>> {
    Stamped::read(json, |json| Ok((allocation::Slice::read(json)?, Slice::read_if_on(json, node)?)))
}

pub fn read_class(json: &str) -> serde_json::Result<Stamped<ClassItem>> {
    Stamped::read(json, |json| Ok((allocation::Class::read(json)?, serde_json::from_str(json)?)))
}

pub fn read_taint_rule(json: &str) -> serde_json::Result<Stamped<TaintRule>> {
    Stamped::read(json, TaintRule::read)
}

/// Returns where the server has DeviceTaintRules, if it has them. It asks for the served kinds, since a role that
/// lacks the rules is refused a list of them whether they exist or not.
pub fn find_taint_rules(api: &Api) -> Result<Option<ApiPath>, ApiError> {
    for version in TAINT_RULE_VERSIONS {
        match api.find_kind(Some(&format!("resource.k8s.io/{version}")), "devicetaintrules") {
            Err(error) if error.is(NOT_FOUND) || error.is(FORBIDDEN) => {}
            found => return Ok(Some(found?.path)),
        }
    }
    Ok(None)
}

pub struct Lister<'a> {
    pub cluster: &'a Cluster,
    pub owner: &'a Link,
    /// The DeviceClasses to get one by one, if our role may not list them. The roles of earlier releases may not.
    pub needed_classes: BTreeSet<String>,
}

impl Lister<'_> {
    /// On return, the copy shows all that had happened to the kind before the call.
    pub fn catch_up(&self, kind: Kind) -> Result<(), ApiError> {
        for _ in 0..MAX_ATTEMPTS {
            let Some(listed) = self.list_kind(kind)? else { return Ok(()) };
            if self.owner.ask(|reply| Message::Listed(listed, reply))? != Verdict::ListAgain {
                return Ok(());
            }
        }
        Err(ApiError::unanswered(
            "the API server keeps breaking our watches off; check its log, and the network",
        ))
    }

    fn list_kind(&self, kind: Kind) -> Result<Option<Listed>, ApiError> {
        let node = &self.cluster.node_name;
        Ok(match kind {
            Kind::Slices => {
                let read = |json: &str| read_slice(json, node);
                Some(Listed::Slices(self.list(kind, &ApiPath::of::<kinds::ResourceSlice>(), read)?))
            }
            Kind::Classes => Some(Listed::Classes(self.list_classes()?)),
            Kind::TaintRules => self.list_taint_rules()?.map(Listed::TaintRules),
            Kind::Claims => {
                let read = |json: &str| WatchedClaim::read(json, node);
                Some(Listed::Claims(self.list(kind, &ApiPath::of::<kinds::ResourceClaim>(), read)?))
            }
        })
    }

    fn list_classes(&self) -> Result<FreshList<Stamped<ClassItem>>, ApiError> {
        let path = ApiPath::of::<kinds::DeviceClass>();
        match self.list(Kind::Classes, &path, read_class) {
            Err(error) if error.is(FORBIDDEN) && !self.needed_classes.is_empty() => {}
            listed => return listed,
        }
        let epoch = self.owner.ask(|reply| Message::Epoch(Kind::Classes, reply))?;
        let mut items = Vec::new();
        for name in &self.needed_classes {
            let json: Option<Box<RawValue>> = self.cluster.api.get(&path.clone().named(name))?;
            items.extend(json.and_then(|json| read_class(json.get()).ok()));
        }
        Ok(FreshList { items, version: 0, epoch })
    }

    /// A role that may not list the rules does not stop allocation. The watch has `status` show it.
    fn list_taint_rules(&self) -> Result<Option<FreshList<Stamped<TaintRule>>>, ApiError> {
        let path = find_taint_rules(&self.cluster.api)?;
        self.owner.tell(Message::FoundTaintRules(path.clone()));
        match path.map(|path| self.list(Kind::TaintRules, &path, read_taint_rule)).transpose() {
            Err(error) if error.is(FORBIDDEN) => Ok(None),
            listed => listed,
        }
    }

    fn list<T>(
        &self,
        kind: Kind,
        path: &ApiPath,
        read: impl Fn(&str) -> serde_json::Result<T>,
    ) -> Result<FreshList<T>, ApiError> {
        let epoch = self.owner.ask(|reply| Message::Epoch(kind, reply))?;
        match self.cluster.api.list(path, read) {
            Ok(list) => Ok(FreshList { items: list.items, version: version_from(&list.version), epoch }),
            // A cluster before 1.34 has none of these kinds.
            Err(error) if error.is(NOT_FOUND) => Ok(FreshList { items: Vec::new(), version: 0, epoch }),
            Err(error) => Err(error),
        }
    }
}
