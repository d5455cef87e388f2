//! What the DRA handler's owner is told and asked.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Instant;

use crossbeam_channel::{Sender, bounded};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;

use super::line::{Confirmation, Plan};
use super::streams::StreamId;
use crate::base::threads::{Cancel, tell};
use crate::dra::allocation::{Refusal, TaintRule, Withheld};
use crate::dra::binding::Unbound;
use crate::dra::cache::{Stamped, Verdict, WatchedClaim};
use crate::dra::calls::Session;
use crate::dra::lists::{ClassItem, Kind, Listed, SliceItem};
use crate::dra::objects::AllocationResult;
use crate::dra::{Booking, ClaimKey, Consumer, DeviceId, Order, Report, ReserveError};
use crate::kube::{ApiError, ApiPath, Change, Membership};
use crate::rpc::protos::dra_health::HealthList;
use crate::rpc::{Failure, StreamItem, Unacknowledged};
use crate::views::ResourceView;

type Allocated = Result<Vec<AllocationResult>, Refusal>;

/// A task that needs exclusive use of some resource claims.
pub struct Task {
    /// A task that is cancelled before its turn is dropped.
    pub cancel: Cancel,
    pub work: Box<dyn FnOnce(&mut Session) + Send>,
}

pub enum Message {
    // From the grants.
    Hold(Consumer, Vec<ClaimKey>),
    AllHeld,
    Standing(Vec<String>),
    Reserve(Order, Cancel, Sender<Result<Result<Booking, ReserveError>, Failure>>),
    /// The sender gets each new reason why the resource claims cannot be prepared, and is dropped once there is none.
    AwaitBinding(Vec<ClaimKey>, Cancel, Sender<Unbound>),
    LeaveLine(u64),
    Order(Vec<u64>),
    /// With the name of a grant.
    End(String, Option<Instant>),
    Withhold(Withheld),
    /// `done` is dropped once the writes to the cluster have succeeded or failed.
    Release {
        grant: Consumer,
        done: Sender<Infallible>,
    },
    Run(Vec<ClaimKey>, Task),
    /// Asks whether a DeviceClass has this name, after a fresh list.
    LookForClass(String, Sender<Result<bool, Failure>>),

    // From the watches.
    Membership(Membership),
    Slices(Change<Stamped<SliceItem>>),
    Classes(Change<Stamped<ClassItem>>),
    TaintRules(ApiPath, Box<Change<Stamped<TaintRule>>>),
    Claims(Change<WatchedClaim>),

    // From a task that lists.
    Epoch(Kind, Sender<u64>),
    Listed(Listed, Sender<Verdict>),
    FoundTaintRules(Option<ApiPath>),
    HasClass(String, Sender<bool>),

    // From the task that writes to resource claims. A number is a resource version.
    /// It allocates only if every watch is synced. Otherwise the answer names the kinds to list.
    AllocateIfSynced(Plan, Sender<Result<Allocated, Vec<Kind>>>),
    Allocate(Plan, Sender<Allocated>),
    Wait(Plan),
    /// Asks which other resource claim uses one of these devices here.
    Rival(ClaimKey, Vec<DeviceId>, Sender<Option<(ClaimKey, DeviceId)>>),
    /// Asks which of these devices is kept from requests, and why.
    Withholding(Vec<DeviceId>, Sender<Option<(DeviceId, &'static str)>>),
    CountByClass(BTreeSet<DeviceId>, Sender<BTreeMap<String, usize>>),
    FollowTemplates,
    Answered(Box<WatchedClaim>),
    Deleted(ClaimKey, u64),
    /// An allocation was written against this version, and the outcome is unknown.
    Doubt(ClaimKey, u64, Vec<DeviceRequestAllocationResult>),
    Confirm(Confirmation),
    CleanedUp(ClaimKey, Result<(), ApiError>),

    // From other tasks, and from the owner itself.
    /// Without a session, the task has panicked or has not run.
    Ran(Vec<ClaimKey>, Option<Box<Session>>),
    Wiped(String, Result<(), ApiError>),
    Streamed(StreamId, StreamItem),
    /// The stream stays paused until the list is applied, which keeps lists in order.
    Decoded(StreamId, Option<(HealthList, Unacknowledged)>),
    ReviewNextWaiter,

    Report(Sender<Report>),
    Describe(Option<String>, Sender<Vec<ResourceView>>),
    Ping(Sender<()>),
}

/// How a task reaches the owner.
#[derive(Clone)]
pub struct Link(pub(super) Sender<Message>);

impl Link {
    pub fn tell(&self, message: Message) {
        tell(&self.0, message);
    }

    /// It has no timeout, since the owner never waits for a task.
    pub fn ask<T>(&self, question: impl FnOnce(Sender<T>) -> Message) -> Result<T, ApiError> {
        let (reply, answer) = bounded(1);
        self.tell(question(reply));
        answer.recv().map_err(|_| ApiError::unanswered("the daemon is stopping"))
    }
}
