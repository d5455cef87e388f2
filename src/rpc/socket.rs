//! Socket files: their identity, and connecting and binding at paths of any length.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::base::threads::{Backoff, Cancel};

/// How many connections may wait for a listener to accept them.
const LISTEN_BACKLOG: i32 = 1024;

/// A file's device and inode. It tells two files apart only while one of them is pinned, because a new socket
/// can get the inode number of a deleted one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for FileId {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// The process at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Unknown when the process is outside our PID namespace.
    pub pid: Option<i32>,
    pub uid: u32,
}

impl Peer {
    pub(super) fn of(stream: &impl AsFd) -> io::Result<Self> {
        let credentials = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
        Ok(Self { pid: Some(credentials.pid()).filter(|&pid| pid > 0), uid: credentials.uid() })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {}: {}", path.display(), self.explanation())]
pub struct ConnectError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl ConnectError {
    pub(super) fn new(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self { path: path.to_owned(), cause: cause.into() }
    }

    pub fn nobody_listens(&self) -> bool {
        matches!(self.cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
    }

    /// Whether a process listens, but its queue of connections is full.
    pub fn is_busy(&self) -> bool {
        self.cause.kind() == io::ErrorKind::WouldBlock
    }

    fn explanation(&self) -> String {
        match self.cause.kind() {
            io::ErrorKind::NotFound => "there is no such socket".into(),
            io::ErrorKind::ConnectionRefused => "nothing listens on it".into(),
            io::ErrorKind::WouldBlock => "its process accepts no connections".into(),
            _ => self.cause.to_string(),
        }
    }

    /// Repeats `attempt` for up to `patience`, because a socket file exists before its process listens.
    pub(super) fn retry<T>(
        patience: Duration,
        cancel: &Cancel,
        attempt: impl Fn() -> Result<T, Self>,
    ) -> Result<T, Self> {
        const PAUSES: Backoff =
            Backoff { first: Duration::from_micros(250), longest: Duration::from_millis(50) };
        let deadline = Instant::now() + patience;
        PAUSES.retry(cancel, attempt, |error| {
            (error.nobody_listens() || error.is_busy()) && Instant::now() < deadline
        })
    }
}

/// One socket file, pinned so that it cannot be mistaken for a later one at the same path.
#[derive(Clone, Debug)]
pub struct SocketFile {
    path: PathBuf,
    id: FileId,
    pin: Arc<OwnedFd>,
}

impl SocketFile {
    pub fn pin(path: &Path) -> Result<Self, ConnectError> {
        let open = || {
            let file = fs::File::from(open_path(path)?);
            let metadata = file.metadata()?;
            if !metadata.file_type().is_socket() {
                return Err(io::Error::other("it is not a socket"));
            }
            Ok(Self { path: path.to_owned(), id: FileId::from(&metadata), pin: Arc::new(file.into()) })
        };
        open().map_err(|cause| ConnectError::new(path, cause))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    /// Where the file really is, with links resolved.
    pub fn real_path(&self) -> io::Result<PathBuf> {
        fs::read_link(short_path(&self.pin))
    }

    /// Whether its path still leads to this file.
    pub fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| FileId::from(&metadata) == self.id)
    }

    /// The process that listens at `path`, found by connecting and hanging up.
    pub fn listener_at(path: &Path) -> Result<Peer, ConnectError> {
        Peer::of(&Self::pin(path)?.connect()?).map_err(|cause| ConnectError::new(path, cause))
    }

    /// Never blocks, even if the listener's queue is full.
    pub(super) fn connect(&self) -> Result<UnixStream, ConnectError> {
        let connect = || {
            let socket = new_socket(SocketFlags::NONBLOCK)?;
            net::connect(&socket, &SocketAddrUnix::new(short_path(&self.pin))?)?;
            Ok(socket.into())
        };
        connect().map_err(|cause: io::Error| ConnectError::new(&self.path, cause))
    }
}

/// Fails if anything is at `path`. The file has `mode`, less the umask, from its first moment.
pub(super) fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidFilename.into());
    };
    let socket = new_socket(SocketFlags::empty())?;
    rustix::fs::fchmod(&socket, Mode::from_raw_mode(mode))?;
    let parent = open_path(parent)?;
    // Tools such as `ss` show the address as bound, so use the real path where it fits.
    let address =
        SocketAddrUnix::new(path).or_else(|_| SocketAddrUnix::new(short_path(&parent).join(name)))?;
    net::bind(&socket, &address)?;
    net::listen(&socket, LISTEN_BACKLOG)?;
    Ok(socket.into())
}

/// The sockets, and links to sockets, directly in `dir`.
pub fn sockets_in(dir: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut sockets = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if let Ok(metadata) = fs::metadata(&path)
            && metadata.file_type().is_socket()
        {
            sockets.push((path, metadata));
        }
    }
    Ok(sockets)
}

fn new_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}

fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// A path to an open file that fits the 108 bytes of a socket address.
fn short_path(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
