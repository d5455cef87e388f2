//! Notices the processes that end and the clients that hang up, at a cost that does not grow with the others.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::base::threads::when_ready;
use crate::grants::core::{ClientId, Input, WatchId, Watched};
use crate::rpc::Caller;
use crate::workloads::jobs::Running;

/// Set in the epoll token of a client. The rest of a token is the ID.
const IS_CLIENT: u64 = 1 << 63;

pub struct Watches {
    epoll: Arc<OwnedFd>,
    /// Each with the name of its grant.
    processes: HashMap<WatchId, (String, Running)>,
    clients: HashMap<ClientId, (String, Caller)>,
    processes_seen: u64,
    awaits_call: bool,
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?),
            processes: HashMap::new(),
            clients: HashMap::new(),
            processes_seen: 0,
            awaits_call: false,
        })
    }

    pub fn add_process(&mut self, grant: &str, running: Running) -> io::Result<Watched> {
        self.processes_seen += 1;
        let watched = Watched { process: running.process, watch: WatchId(self.processes_seen) };
        epoll::add(&self.epoll, &running, EventData::new_u64(watched.watch.0), EventFlags::IN)?;
        self.processes.insert(watched.watch, (grant.to_owned(), running));
        Ok(watched)
    }

    pub fn add_client(&mut self, grant: &str, client: ClientId, caller: Caller) -> io::Result<()> {
        epoll::add(&self.epoll, &caller, EventData::new_u64(IS_CLIENT | client.0), EventFlags::RDHUP)?;
        self.clients.insert(client, (grant.to_owned(), caller));
        Ok(())
    }

    pub fn remove_process(&mut self, watch: WatchId) {
        self.take_process(watch);
    }

    pub fn remove_client(&mut self, client: ClientId) {
        self.take_client(client);
    }

    /// Each watch fires once, and is then removed.
    pub fn take_fired(&mut self) -> Vec<Input> {
        let mut inputs = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 256];
        while let Ok((events @ [_, ..], _)) =
            epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()))
        {
            inputs.extend(events.iter().filter_map(|event| self.fire(event.data.u64())));
        }
        inputs
    }

    /// Runs `callback` once, when a watch has fired. It does nothing more until [`Self::note_call`].
    pub fn on_next(&mut self, callback: impl FnOnce() + Send + 'static) {
        if !self.awaits_call {
            // If this fails, the owner looks at the next tick.
            self.awaits_call = when_ready(self.epoll.clone(), EventFlags::IN, callback).is_ok();
        }
    }

    pub fn note_call(&mut self) {
        self.awaits_call = false;
    }

    fn fire(&mut self, token: u64) -> Option<Input> {
        if token & IS_CLIENT == 0 {
            let watch = WatchId(token);
            Some(Input::ProcessEnded(self.take_process(watch)?, watch))
        } else {
            let client = ClientId(token & !IS_CLIENT);
            Some(Input::ClientGone(self.take_client(client)?, client))
        }
    }

    /// Closing a descriptor would not end its watch while a duplicate is open, in gRPC or in a child.
    fn take_process(&mut self, watch: WatchId) -> Option<String> {
        let (grant, running) = self.processes.remove(&watch)?;
        let _ = epoll::delete(&self.epoll, &running);
        Some(grant)
    }

    fn take_client(&mut self, client: ClientId) -> Option<String> {
        let (grant, caller) = self.clients.remove(&client)?;
        let _ = epoll::delete(&self.epoll, &caller);
        Some(grant)
    }
}
