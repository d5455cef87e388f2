//! What goes into the grants' core, and what comes out.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::Request;
use super::shares::Amounts;
use super::withheld::Outsider;
use crate::base::linux::acl::Guest;
use crate::dra::{self, ClassNames, DeviceId, Turn};
use crate::grants::Acquired;
use crate::grants::allocation::LoosePath;
use crate::grants::error::{Refusal, StepError};
use crate::grants::limits::Limits;
use crate::grants::parts::{HeldDevices, VolumePart};
use crate::grants::record::{Container, Grant, Ticket};
use crate::grants::spec::Spec;
use crate::grants::wants::Wants;
use crate::hooks::blocking::News;
use crate::plugins::devices::{PluginOptions, Resource};
use crate::storage::objects::Key;
use crate::store::history::RecentUse;
use crate::telemetry::events::{Event, GrantSummary};
use crate::views::{CordonView, DeviceName, HoldView, ProcessView};
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::{Job, Process};

/// Stands for one request of a client. Each gets exactly one answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

/// Stands for the owner's watch on a process. It lasts until the process ends, or until [`Effect::Unwatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WatchId(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Watched {
    pub process: Process,
    pub watch: WatchId,
}

/// A variant's first `String` is the name of a grant, unless it says otherwise.
pub enum Input {
    Acquire(Box<Request>),
    Order(String, ClientId, Order),
    /// Root moves a waiting request.
    Move(String, ClientId, Side),
    Cordon(CordonView),
    Uncordon(DeviceName),
    OutsidersFound(Vec<Outsider>),
    OutsidersGone(Vec<Outsider>),
    /// The client is answered once no grant with this volume claim is about to go.
    AwaitReleases(ClientId, Key),
    /// A client has hung up before its request to acquire was answered.
    ClientGone(String, ClientId),
    ProcessEnded(String, WatchId),
    /// `resource` is `None` once it is forgotten, and `plugin` while none serves it.
    Resource {
        name: String,
        resource: Option<Resource>,
        plugin: Option<PluginOptions>,
    },
    /// `health` is `None` while no plugin serves the driver.
    DraDriver {
        name: String,
        health: Option<Arc<HashMap<DeviceId, bool>>>,
    },
    DeviceClasses(ClassNames),
    /// The request with this place in the line for DRA devices might now be met.
    Called(u64),
    /// When the request with this place will have its DRA devices at the latest, if that is known.
    Expected(u64, Option<Instant>),
    /// What has failed for want of a claim, a volume or a driver might now succeed.
    RetryHint,
    Redeclare(Declared),
    /// The task in flight has reserved its resource claims, which makes the grant come to these amounts. It waits for
    /// [`Effect::FitsLimits`].
    Reserved(String, Amounts),
    /// The task in flight has heard which devices a plugin prefers, and waits for [`Effect::Chosen`].
    Preferred {
        grant: String,
        resource: String,
        ids: Vec<String>,
    },
    /// The task in flight is repeating a driver's step, which has failed with this error.
    Repeating(String, String),
    /// The task in flight waits for this, which is no failure.
    Waiting(String, String),
    /// The task in flight has given the devices back, and goes on with the other parts.
    DevicesFreed(String),
    Done(String, Box<Outcome>),
    FromHooks {
        grant: String,
        id: u64,
        news: News,
    },
    /// `survivors` is `None` if the job has no process left.
    Counted {
        grant: String,
        id: u64,
        survivors: Option<Survivors>,
    },
    /// It is `None` if the survey has failed.
    Surveyed(Option<Survey>),
}

/// What the flags say about grants.
#[derive(Clone, Default)]
pub struct Declared {
    /// In the order declared.
    pub standing: Vec<(String, Wants)>,
    /// Its members may start containers with the standing grants.
    pub control_group: Option<u32>,
    pub limits: Limits,
}

/// An end of the queue.
#[derive(Clone, Copy)]
pub enum Side {
    Front,
    Back,
}

pub enum Effect {
    Acquired(ClientId, Result<Box<Acquired>, Refusal>),
    /// The answer to any other request, which may be a notice for the user.
    Answer(ClientId, Result<Option<String>, Refusal>),
    /// Starts a task, which must end in one [`Input::Done`].
    Start(Box<Subject>, Step),
    /// Tells the grant's task to stop waiting for plugins.
    Cancel(String),
    Chosen(String, HeldDevices),
    FitsLimits(String, bool),
    /// The process may have ended already.
    Unwatch(WatchId),
    /// It must end in one [`Input::Counted`].
    CountSurvivors {
        grant: String,
        id: u64,
        job: Job,
    },
    /// Kills the container if it has only been created.
    EndIfUnstarted(Container),
    /// It must end in one [`Input::Surveyed`].
    Survey(SurveyPlan),
    /// The request with this place no longer waits for DRA devices, so none are to be kept for it.
    LeaveLine(u64),
    /// The requests with these places get DRA devices first, in this order.
    OrderOfLine(Vec<u64>),
    /// When the time of a grant with resource claims is up, if it has a limit.
    EndOfClaims(String, Option<Instant>),
    WithholdFromClaims(dra::Withheld),
    /// Those that no longer use their device must come back as [`Input::OutsidersGone`].
    CheckOutsiders(Vec<Outsider>),
    /// With `can_wait`, it may be stored with some later commit.
    StoreTicket {
        ticket: Box<Ticket>,
        can_wait: bool,
    },
    DropTicket(String),
    StoreRecentUse(Vec<RecentUse>),
    Emit(Event),
    /// A line for the log.
    Debug(String),
    /// The store's list of resources gains or loses this one.
    StoreResource {
        name: String,
        exists: bool,
    },
    /// The resource's IDs may lead to other device files now.
    ResourceChanged {
        name: String,
        resource: Option<Resource>,
    },
    /// No grant holds a device of it, so it may be forgotten when this grace period ends.
    ResourceUnused {
        name: String,
        expires_at: Instant,
    },
    /// The grant with this ID no longer has the device files of its resources.
    LetGoOfResourceFiles(u64),
    /// The grant with this ID no longer has any device file.
    LetGoOfAllFiles(u64),
}

/// What a client can ask of a grant that exists.
pub enum Order {
    Release(Release),
    /// `token` is what the container's runtime has read in the grant's spec.
    StartContainer {
        uid: u32,
        token: u64,
        id: String,
        process: Watched,
    },
}

/// How a grant is to be released.
#[derive(Clone, Copy, Debug, Default)]
pub struct Release {
    /// Who asks. It is unset if the daemon itself releases the grant.
    pub uid: Option<u32>,
    /// What runs with the grant is sent SIGTERM, and is not waited for.
    pub terminate: bool,
    pub force: bool,
    pub abandon: bool,
    pub skip_hooks: bool,
}

/// The grant that a task works on.
pub struct Subject {
    pub grant: Grant,
    pub spec: Option<Spec>,
    /// Who may read the spec, beside root and the daemon's user.
    pub reader: Option<Guest>,
    /// What blocking hooks are told about it. It is set only during a release.
    pub summary: Option<GrantSummary>,
    /// What the history is to have of it. It is set only during a release, and lacks `until` if that is the moment at
    /// which nothing runs with the grant any more.
    pub hold: Option<HoldView>,
}

/// What one task does.
pub enum Step {
    /// `wait` is the time that the client has left. A standing grant has neither.
    Acquire {
        questions: Vec<Question>,
        client: Option<ClientId>,
        wait: Option<Duration>,
        turn: Turn,
    },
    StartContainer(Container),
    Release {
        is_in_use: bool,
        how: Release,
    },
    FinishRelease,
    PrepareAgain,
    WriteSpec,
    Save,
}

/// A GetPreferredAllocation call to make.
pub struct Question {
    pub resource: String,
    pub candidates: Vec<String>,
}

pub struct Outcome {
    pub result: Result<(), StepError>,
    /// It is `None` if the task has panicked, or could not be started.
    pub progress: Option<Progress>,
}

/// How a grant stands after a task, whether that has succeeded or not.
pub struct Progress {
    pub grant: Grant,
    pub spec: Option<Spec>,
    pub is_gone: bool,
    /// Nothing is left to do until a blocking hook succeeds or a process ends.
    pub awaits_hooks: bool,
    /// The restored containers that the task has found running with the grant.
    pub restored: Vec<Watched>,
}

/// The processes of a job that have outlived its command. All fields are empty if the count has failed.
#[derive(Default)]
pub struct Survivors {
    pub listed: Vec<ProcessView>,
    /// How many more there are.
    pub unlisted: usize,
    /// The job cannot be over while this one runs, so no other needs a watch.
    pub oldest: Option<WatchId>,
}

/// What to look at on the machine, to find the specs that no longer fit it and the mounts that are gone.
pub struct SurveyPlan {
    pub needs_vendor_specs: bool,
    /// By grant name.
    pub loose_paths: Vec<(String, Arc<[LoosePath]>)>,
    /// By grant ID.
    pub volumes: Vec<(u64, VolumePart)>,
}

pub struct Survey {
    /// It is unset unless the plan has asked for it.
    pub vendor_specs: Option<Arc<Catalog>>,
    /// The grants that have a spec in which each path still means the same file.
    pub intact: HashSet<String>,
    /// By grant ID, which mount it lacks.
    pub unmounted: HashMap<u64, String>,
}
