//! One thread that notices closed connections.
//!
//! A gRPC channel made from a descriptor cannot report its state: asking aborts the process.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, unbounded};
use once_cell::sync::OnceCell;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::threads::{spawn_owner, tell};

struct Watch {
    /// Held until the hang-up, so that its number names no other stream meanwhile.
    stream: Arc<UnixStream>,
    callback: Box<dyn FnOnce() + Send>,
}

struct Hangups {
    epoll: Arc<OwnedFd>,
    watches: Sender<Watch>,
}

/// Runs `callback`, which must not block, once either side has shut `stream` down.
pub(super) fn watch(stream: &Arc<UnixStream>, callback: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    static HANGUPS: OnceCell<Hangups> = OnceCell::new();
    let Hangups { epoll, watches } = HANGUPS.get_or_try_init(start)?;
    // Added disarmed first: a failure then leaves nothing behind.
    let token = EventData::new_u64(token(stream));
    epoll::add(epoll, stream, token, EventFlags::ONESHOT)?;
    tell(watches, Watch { stream: stream.clone(), callback });
    // Arming also repeats a hang-up that came before the thread knew of the watch. It fails only if the
    // thread has already seen one and removed the stream.
    let _ = epoll::modify(epoll, stream, token, EventFlags::RDHUP | EventFlags::ONESHOT);
    Ok(())
}

fn token(stream: &UnixStream) -> u64 {
    stream.as_raw_fd().unsigned_abs().into()
}

fn start() -> io::Result<Hangups> {
    let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
    let (watches, arrivals) = unbounded();
    let hangups = Hangups { epoll: epoll.clone(), watches };
    spawn_owner("hangups", move || run(&epoll, &arrivals))?;
    Ok(hangups)
}

fn run(epoll: &OwnedFd, arrivals: &Receiver<Watch>) {
    let mut watches = HashMap::new();
    let mut buffer = [MaybeUninit::uninit(); 64];
    loop {
        // With a valid descriptor and buffer, only a signal can fail the wait.
        let Ok((events, _)) = epoll::wait(epoll, &mut buffer, None) else { continue };
        watches.extend(arrivals.try_iter().map(|watch| (token(&watch.stream), watch)));
        for event in events {
            if let Some(watch) = watches.remove(&event.data.u64()) {
                // gRPC holds a duplicate of the descriptor, so closing ours would not remove it.
                let _ = epoll::delete(epoll, &watch.stream);
                (watch.callback)();
            }
        }
    }
}
