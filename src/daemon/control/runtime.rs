//! The daemon's answers to `nodeplug-runtime`.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::Control;
use crate::base::error::Invalid;
use crate::base::http::LONGEST_REQUEST;
use crate::base::text::printable;
use crate::base::threads::Pool;
use crate::base::timed::Timed;
use crate::grants::{REQUEST_KEYS, parse_request};
use crate::rpc::protos::control::{AcquireRequest, StartContainerRequest};
use crate::rpc::{Admission, Caller, Code, Status, Ticket};
use crate::workloads::jobs::Cgroup;
use crate::workloads::oci::Config;
use crate::workloads::oci::protocol::{self, Attach, Create, GrantId, REQUEST, Reply, Request};

/// The annotation that names a container's grant.
const GRANT: &str = "nodeplug.local/grant";
/// Podman gives up after 4 minutes, and leaves the runtime running. A dockerd that is starting answers nobody until
/// its containers run.
const LONGEST_WAIT: Duration = Duration::from_secs(180);
/// It leaves room for the largest environment that Linux allows by default.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// Engines show this many characters of a container's ID.
const SHORT_ID_LENGTH: usize = 12;

/// Counts a request's memory against its user's limits, until its reply has been sent.
struct RequestMemory<'a> {
    admission: &'a Admission,
    caller: Caller,
    tickets: Vec<Ticket>,
}

impl RequestMemory<'_> {
    fn reserve(&mut self, bytes: usize) -> Result<(), Status> {
        self.tickets.push(self.admission.admit_request(|| Some(self.caller.peer.uid), bytes)?);
        Ok(())
    }
}

impl Control {
    pub fn serve_runtime(&self, stream: &UnixStream, admission: &Admission, pool: &Pool) -> io::Result<()> {
        let mut client = Timed { stream, deadline: Instant::now() + LONGEST_REQUEST };
        let mut memory =
            RequestMemory { admission, caller: Caller::of_stream(stream.try_clone()?)?, tickets: Vec::new() };
        let length = protocol::read_length(&mut client)?;
        let reply = self.answer_runtime(&mut client, length, &mut memory, pool).unwrap_or_else(|status| {
            Reply::Refused { reason: printable(status.message()), may_pass: status.code() == Code::ABORTED }
        });
        client.deadline = Instant::now() + LONGEST_REQUEST;
        protocol::send(client, &reply)?;
        // The kernel skips its wait only shortly after a move, and the acquire may have taken longer than that.
        if matches!(reply, Reply::Created { .. }) {
            pool.run(Cgroup::expect_a_move, drop);
        }
        Ok(())
    }

    fn answer_runtime(
        &self,
        client: impl Read,
        length: usize,
        memory: &mut RequestMemory,
        pool: &Pool,
    ) -> Result<Reply, Status> {
        if length > MAX_MESSAGE_BYTES {
            let limit = MAX_MESSAGE_BYTES >> 20;
            return Err(Invalid(format!(
                "the container's configuration is larger than {limit} MiB; shorten it"
            ))
            .into());
        }
        memory.reserve(length)?;
        // The cause is left out, since it could quote a secret in the container's variables.
        let unreadable =
            |_| Invalid("cannot read the request; use the daemon's version of nodeplug-runtime".into());
        match protocol::read_message(client, length).map_err(unreadable)? {
            Request::Create(create) => {
                memory.reserve(Config::bytes_to_parse(&create.config))?;
                // The runtime is about to move the container to a cgroup. The kernel's wait for that can begin now.
                pool.run(Cgroup::expect_a_move, drop);
                self.create_container(memory.caller.clone(), create)
            }
            Request::Attach(attach) => self.attach_container(&memory.caller, attach),
        }
    }

    fn create_container(&self, caller: Caller, create: Create) -> Result<Reply, Status> {
        let mut config = Config::parse(&create.config, create.is_rootless)?;
        let request = read_request(&config)
            .map_err(|error| Invalid(format!("cannot take the annotation {REQUEST}: {error}")))?;
        // Each start has a name of its own, since the grant of the previous start may still wait for a hook.
        let short_id: String =
            create.container.chars().filter(char::is_ascii_alphanumeric).take(SHORT_ID_LENGTH).collect();
        let name = format!("container-{short_id}-{:06x}", create.nonce);
        let wait_millis = request.wait_millis.saturating_sub(create.waited_millis);
        let request = AcquireRequest { name: name.clone(), wait_millis, tied_to_caller: true, ..request };

        let given =
            self.grants.acquire_for_container(caller, &create.container, &request, !create.will_attach);
        let (edits, token) = given.map_err(|refusal| {
            Status::new(
                refusal.code(),
                format!("cannot give the container what it asks for: {}", refusal.message()),
            )
        })?;
        config.apply(edits)?;
        config.annotate(GRANT, &name)?;
        Ok(Reply::Created { grant: GrantId { name, token }, config: config.text() })
    }

    fn attach_container(&self, caller: &Caller, attach: Attach) -> Result<Reply, Status> {
        let request = StartContainerRequest {
            name: attach.grant.name,
            id: attach.grant.token,
            container_id: attach.container,
            container_pid: attach.container_pid,
            caller_pid: attach.caller_pid,
            ..Default::default()
        };
        self.grants.start_container(caller, &request).map(|()| Reply::Attached)
    }
}

fn read_request(config: &Config) -> Result<AcquireRequest, Invalid> {
    if config.annotation(GRANT).is_some() {
        return Err(Invalid(format!(
            "the annotation {GRANT} shows that the configuration has the devices of an earlier start; write it anew"
        )));
    }
    if let Some(key) = REQUEST_KEYS.iter().find(|key| config.annotation(key).is_some()) {
        return Err(Invalid(format!(
            "{key}= has become an annotation of its own, since Podman 4 splits at each comma; put the whole \
             annotation in double quotes, and those in single ones"
        )));
    }
    let request = parse_request(config.annotation(REQUEST).unwrap_or_default())?;
    if Duration::from_millis(request.wait_millis) > LONGEST_WAIT {
        let longest = humantime::format_duration(LONGEST_WAIT);
        return Err(Invalid(format!(
            "a container that waits can hold up its engine; ask for wait={longest} at most, or wait with \
             `nodeplug acquire`"
        )));
    }
    Ok(request)
}
