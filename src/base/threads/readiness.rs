//! One thread that notices closed connections and ended processes, by their descriptors.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};
use once_cell::sync::OnceCell;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{spawn_named, tell};

const MAX_EVENTS_PER_WAIT: usize = 64;

type Descriptor = Arc<dyn AsFd + Send + Sync>;

struct Watch {
    /// Kept open until it is ready, so that no other file can take its number before then.
    descriptor: Descriptor,
    callback: Box<dyn FnOnce() + Send>,
}

struct Watcher {
    epoll: Arc<OwnedFd>,
    watches: Sender<Watch>,
}

/// Runs `callback`, which must not block, once `descriptor` is ready for `awaited` or has hung up.
pub fn when_ready(
    descriptor: Descriptor,
    awaited: EventFlags,
    callback: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    static WATCHER: OnceCell<Watcher> = OnceCell::new();
    let Watcher { epoll, watches } = WATCHER.get_or_try_init(start)?;
    // Add the descriptor disarmed, before the thread is told of it, so that a failure leaves nothing behind.
    let token = EventData::new_u64(token(&descriptor));
    epoll::add(epoll, &descriptor, token, EventFlags::ONESHOT)?;
    tell(watches, Watch { descriptor: descriptor.clone(), callback: Box::new(callback) });
    // Arming reports again any hang-up that came before the thread knew of the watch. Arming fails only if the
    // thread has already handled a hang-up and removed the descriptor.
    let _ = epoll::modify(epoll, &descriptor, token, awaited | EventFlags::ONESHOT);
    Ok(())
}

/// Whether `descriptor` is ready for `awaited`, or has hung up, at this moment.
pub fn is_ready(descriptor: impl AsFd, awaited: PollFlags) -> bool {
    poll(&mut [PollFd::new(&descriptor, awaited)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

fn token(descriptor: &Descriptor) -> u64 {
    descriptor.as_fd().as_raw_fd().unsigned_abs().into()
}

fn start() -> io::Result<Watcher> {
    let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
    let (watches, arrivals) = unbounded();
    let watcher = Watcher { epoll: epoll.clone(), watches };
    spawn_named("readiness", move || run(&epoll, &arrivals))?;
    Ok(watcher)
}

fn run(epoll: &OwnedFd, arrivals: &Receiver<Watch>) {
    let mut watches = HashMap::new();
    let mut buffer = [MaybeUninit::uninit(); MAX_EVENTS_PER_WAIT];
    loop {
        // With a valid descriptor and buffer, only a signal can fail the wait.
        let Ok((events, _)) = epoll::wait(epoll, &mut buffer, None) else { continue };
        watches.extend(arrivals.try_iter().map(|watch| (token(&watch.descriptor), watch)));
        for event in events {
            if let Some(watch) = watches.remove(&event.data.u64()) {
                // Remove it explicitly. gRPC holds a duplicate of each connection's descriptor, so closing ours
                // would leave it in the epoll set.
                let _ = epoll::delete(epoll, &watch.descriptor);
                (watch.callback)();
            }
        }
    }
}
