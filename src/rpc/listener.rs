//! Listens on a Unix socket, and passes on the connections that are admitted.

use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use super::{Admission, SocketFile, socket};
use crate::base::files::{advice, is_shortage};
use crate::base::threads::{Cancel, CancelOnDrop, Pool, spawn_named};

const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// Dropping the server closes its gRPC connections, and removes its socket file unless another file has replaced it.
pub struct Server {
    file: SocketFile,
    listener: Arc<UnixListener>,
    running: Option<CancelOnDrop>,
}

impl Server {
    /// Listens at `path`, where nothing may exist, on a socket file with `mode`. `take` must not block.
    pub(super) fn start(
        path: &Path,
        mode: u32,
        admission: Admission,
        take: impl FnMut(UnixStream) + Send + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(socket::listen(path, mode)?);
        let file = SocketFile::pin(path).map_err(|error| error.cause)?;
        let (running, stopped) = Cancel::pair();
        let server = Self { file, listener: listener.clone(), running: Some(running) };
        spawn_named("accept", move || accept(&listener, &admission, take, &stopped))?;
        Ok(server)
    }

    /// For a protocol other than gRPC. `serve` gets each connection on a thread of the pool.
    pub fn of_connections(
        path: &Path,
        mode: u32,
        pool: Pool,
        admission: Admission,
        serve: impl Fn(&UnixStream) -> io::Result<()> + Clone + Send + 'static,
    ) -> io::Result<Self> {
        Self::start(path, mode, admission, move |stream| {
            let serve = serve.clone();
            let work = move || {
                if let Err(cause) = serve(&stream) {
                    log::debug!("a request has no answer: {cause}");
                }
                // Closing alone would not end a connection whose descriptor has been copied.
                let _ = stream.shutdown(Shutdown::Both);
            };
            pool.run(work, drop);
        })
    }

    pub fn file(&self) -> &SocketFile {
        &self.file
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.file.is_in_place() {
            let _ = fs::remove_file(self.file.path());
        }
        self.running = None;
        // This wakes the thread that is blocked in `accept`.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn accept(
    listener: &UnixListener,
    admission: &Admission,
    mut take: impl FnMut(UnixStream),
    stopped: &Cancel,
) {
    let mut was_short = false;
    while !stopped.is_cancelled() {
        let accepted = listener.accept();
        let shortage = accepted.as_ref().err().filter(|cause| is_shortage(cause));
        if let Some(cause) = shortage
            && !was_short
        {
            log::warn!("cannot accept a connection: {cause}; {}", advice(cause, "try again"));
        }
        was_short = shortage.is_some();
        match accepted {
            Ok((stream, _)) if admission.admit_connection(&stream) => take(stream),
            Ok(_) => {}
            // The connection stays in the listener's queue until the next attempt.
            Err(_) => stopped.sleep(PAUSE_AFTER_ACCEPT_ERROR),
        }
    }
}
