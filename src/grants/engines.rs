//! What container engines ask of the grants, through the runtime, the OCI hook and the volume driver.

use std::time::Duration;

use super::core::Release;
use super::error::Refusal;
use super::owner::{Message, StartCall};
use super::record::Asker;
use super::{Grants, follow};
use crate::base::linux::users::is_admin;
use crate::base::text::clipped;
use crate::rpc::protos::control::{AcquireRequest, StartContainerRequest, VolumeRequest};
use crate::rpc::{Caller, Status};
use crate::storage::objects::Key;
use crate::telemetry::events::Event;
use crate::views::GrantState;
use crate::workloads::cdi::Edits;

/// An engine tries only once to start a container, so its requests wait this long for a plugin that is restarting.
const PLUGIN_RESTART: Duration = Duration::from_secs(15);
/// For this long after the daemon's start, they wait for plugins that have yet to start, as at a boot. Docker waits
/// 2 minutes for a volume.
const PLUGIN_START: Duration = Duration::from_secs(100);

impl Grants {
    /// Acquires a grant for a container's runtime. Returns its edits, and the token by which the container starts.
    pub fn acquire_for_container(
        &self,
        caller: Caller,
        container: &str,
        request: &AcquireRequest,
        needs_hook: bool,
    ) -> Result<(Edits, u64), Status> {
        // Nobody may be there to read the refusal, as when an engine restarts the container.
        let acquired = self.acquire_as(Asker::Runtime, caller, request).inspect_err(|refusal| {
            self.events.emit(Event::ContainerRefused {
                name: clipped(&request.name),
                container: clipped(container),
                error: clipped(refusal.message()),
            });
        })?;
        let edits = self.context.specs.read(&request.name);
        let mut edits =
            edits.map_err(|cause| Refusal::Failed(format!("{cause:#}; start the container again")))?;
        edits.hooks.retain(|hook| needs_hook || hook.path != self.context.program);
        Ok((edits, acquired.token))
    }

    /// Mounts a claim for the volume driver, and returns its path. It is safe to repeat.
    pub fn mount_for_engine(&self, caller: Caller, name: &str, claim: &Key) -> Result<String, Status> {
        // A grant needs a path for its CDI spec. An engine mounts the volume wherever its user says.
        let volume = VolumeRequest { claim: claim.label(), path: "/volume".to_owned(), ..Default::default() };
        let request = AcquireRequest { name: name.to_owned(), volumes: vec![volume], ..Default::default() };
        Ok(self.acquire_as(Asker::VolumeDriver, caller, &request)?.host_paths.concat())
    }

    pub fn unmount_for_engine(&self, name: &str) -> Result<(), Status> {
        let how = Release { uid: Some(self.daemon_user.uid), force: true, ..Release::default() };
        Ok(self.request(|reply| Message::Release(name.to_owned(), how, reply)).map(drop)?)
    }

    /// Whether the grant is gone, or will be with no further request.
    pub fn is_released(&self, name: &str) -> bool {
        self.list(Some(name))
            .is_ok_and(|grants| grants.iter().all(|grant| grant.state == GrantState::Releasing))
    }

    /// Lets a container start with a grant. A refusal is also emitted as an event, since crun discards what the
    /// hook prints.
    pub fn start_container(&self, caller: &Caller, request: &StartContainerRequest) -> Result<(), Status> {
        let Err(refusal) = self.ask_to_start(caller, request) else { return Ok(()) };
        if request.is_last || !matches!(refusal, Refusal::TryAgain(_)) {
            self.events.emit(Event::ContainerRefused {
                name: clipped(&request.name),
                container: clipped(&request.container_id),
                error: clipped(&refusal.to_string()),
            });
        }
        Err(refusal.into())
    }

    fn ask_to_start(&self, caller: &Caller, request: &StartContainerRequest) -> Result<(), Refusal> {
        let uid = caller.peer.uid;
        let shares_namespace = caller.peer.pid == Some(request.caller_pid);
        // Root's runtime starts containers as any user.
        let owner = (!is_admin(uid)).then_some(uid);
        let process = follow(shares_namespace.then_some(request.container_pid), owner, "the container")?;
        let grant = request.name.clone();
        let container = clipped(&request.container_id);
        let call = |reply| StartCall { grant, uid, token: request.id, container, process, reply };
        self.request(|reply| Message::StartContainer(call(reply))).map(drop)
    }

    /// How long a request waits for a plugin that is not there, even if it would not wait for devices.
    pub(super) fn wait_for_plugins(&self, asker: Asker) -> Duration {
        match asker {
            Asker::User => Duration::ZERO,
            Asker::Runtime | Asker::VolumeDriver => {
                PLUGIN_START.saturating_sub(self.started.elapsed()).max(PLUGIN_RESTART)
            }
        }
    }
}
