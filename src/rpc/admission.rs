//! Which connections and requests a socket takes.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::process::{Resource, getrlimit};

use super::allowance::{Allowance, Limits, Reached, Taken};
use super::{Code, Peer, Status};
use crate::base::linux::users::is_admin;
use crate::base::threads::{Quota, when_ready};

pub const REQUESTS: Limits = Limits { admins: 1024, each_member: 512, all_members: 4096 };
const MEBIBYTE: usize = 1 << 20;
const REQUEST_BYTES: Limits =
    Limits { admins: 1024 * MEBIBYTE, each_member: 8 * MEBIBYTE, all_members: 256 * MEBIBYTE };
/// A member's connection takes two descriptors, its request one, and its command one.
const DESCRIPTORS_PER_CONNECTION: u64 = 4;
const MAX_CONNECTIONS_OF_ALL_MEMBERS: u64 = 8192;
const MAX_CONNECTIONS_OF_EACH_MEMBER: usize = 1024;

/// Sockets that are given clones of one share its limits.
#[derive(Clone)]
pub enum Admission {
    /// For a socket whose users are all trusted alike.
    Together(Quota),
    ByUser {
        connections: Allowance,
        requests: Allowance,
        bytes: Allowance,
    },
}

/// The socket takes no more of this user's requests for now.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Busy(String);

impl Busy {
    fn at(limit: Reached, about_own_limit: String) -> Self {
        Self(match limit {
            Reached::Own => about_own_limit,
            Reached::AllMembers => {
                "the members' requests together are at the daemon's limit; try again shortly".to_owned()
            }
        })
    }
}

impl From<Busy> for Status {
    fn from(error: Busy) -> Self {
        Self::new(Code::RESOURCE_EXHAUSTED, error)
    }
}

/// The request counts against the limits for as long as its ticket is kept.
pub type Ticket = Box<dyn Send>;

impl Admission {
    pub fn together() -> Self {
        Self::Together(Quota::new(REQUESTS.admins))
    }

    /// The most connections that members can have. Each may keep a thread waiting for its request.
    pub const MAX_CONNECTIONS_OF_MEMBERS: u32 = MAX_CONNECTIONS_OF_ALL_MEMBERS as u32;

    pub fn by_user() -> Self {
        // All members together get at most half of the descriptors, and one member at most a quarter of that half.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let all_members =
            (descriptors / 2 / DESCRIPTORS_PER_CONNECTION).min(MAX_CONNECTIONS_OF_ALL_MEMBERS) as usize;
        let each_member = (all_members / 4).min(MAX_CONNECTIONS_OF_EACH_MEMBER);
        Self::ByUser {
            connections: Allowance::new(Limits { admins: usize::MAX, each_member, all_members }),
            requests: Allowance::new(REQUESTS),
            bytes: Allowance::new(REQUEST_BYTES),
        }
    }

    /// Counts the connection until it closes. Returns false if its user has too many.
    pub fn admit_connection(&self, stream: &UnixStream) -> bool {
        let Self::ByUser { connections, .. } = self else { return true };
        let Ok(Peer { uid, .. }) = Peer::of(stream) else { return false };
        if is_admin(uid) {
            return true;
        }
        let (Ok(taken), Ok(watched)) = (connections.take(uid, 1), stream.try_clone()) else { return false };
        // A client that stops sending has ended its connection, as far as gRPC is concerned.
        when_ready(Arc::new(watched), EventFlags::RDHUP, move || drop(taken)).is_ok()
    }

    /// Counts a request of `size` bytes. `uid` is called only if the socket has limits for each user.
    pub fn admit_request(&self, uid: impl FnOnce() -> Option<u32>, size: usize) -> Result<Ticket, Busy> {
        match self {
            Self::Together(quota) => match quota.take(1) {
                Some(share) => Ok(Box::new(share)),
                None => Err(Busy(format!("{} requests are under way; try again shortly", REQUESTS.admins))),
            },
            Self::ByUser { requests, bytes, .. } => {
                let uid = uid().ok_or_else(|| Busy("cannot tell who calls; try again".into()))?;
                let own = |limits: Limits| if is_admin(uid) { limits.admins } else { limits.each_member };
                let request = requests.take(uid, 1).map_err(|reached| {
                    let most = own(REQUESTS);
                    Busy::at(reached, format!("too many requests are under way, and you may have {most}; end some, or try again shortly"))
                })?;
                let room = bytes.take(uid, size).map_err(|reached| {
                    let mebibytes = own(REQUEST_BYTES) / MEBIBYTE;
                    Busy::at(reached, format!("your requests may hold {mebibytes} MiB at one time; send less, or end those that wait"))
                })?;
                let both: [Taken; 2] = [request, room];
                Ok(Box::new(both))
            }
        }
    }
}
