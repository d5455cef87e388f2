//! The machine's processes, as `/proc` has them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::base::files::unless_short;

/// The index of `starttime` among the fields of `/proc/PID/stat` that follow the process's name.
const START_TIME_FIELD: usize = 19;

#[derive(Debug, PartialEq)]
pub struct Stat {
    pub pid: i32,
    pub name: String,
    /// The process has ended, and waits to be reaped.
    pub is_dead: bool,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// In clock ticks since the boot.
    pub started: u64,
}

impl Stat {
    pub fn read(pid: i32) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        Self::parse(&String::from_utf8_lossy(&stat)).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The process's name is in parentheses and may hold any character, so it ends at the last `)`.
    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, fields) = rest.rsplit_once(')')?;
        let fields: Vec<_> = fields.split_whitespace().collect();
        let [state, parent, group, session, ..] = fields[..] else { return None };
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.to_owned(),
            is_dead: matches!(state, "Z" | "X"),
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            started: fields.get(START_TIME_FIELD)?.parse().ok()?,
        })
    }
}

pub fn pids() -> io::Result<impl Iterator<Item = i32>> {
    Ok(fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// As [`pids`], but without the kernel's own threads, of which a large machine has thousands.
pub fn of_programs() -> io::Result<impl Iterator<Item = i32>> {
    // They are the children of process 2. In a PID namespace, that is an ordinary process.
    let sees_kernel = Stat::read(2).is_ok_and(|process| process.parent == 0 && process.name == "kthreadd");
    let children = if sees_kernel { fs::read_to_string("/proc/2/task/2/children").ok() } else { None };
    let children = children.unwrap_or_default();
    let of_kernel: HashSet<i32> = children.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
    Ok(pids()?.filter(move |pid| !of_kernel.contains(pid)))
}

/// The path of the process's cgroup within the hierarchy of cgroup v2, if it is in one.
pub fn cgroup_of(process: impl Display) -> io::Result<Option<PathBuf>> {
    let memberships = fs::read(format!("/proc/{process}/cgroup"))?;
    let path = memberships.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"0::"));
    Ok(path.map(|path| OsStr::from_bytes(path).into()))
}

/// The user who started a process, and the user whose rights it has. They differ for a set-user-ID program.
pub struct Users {
    pub real: u32,
    pub effective: u32,
}

impl Users {
    pub fn of(pid: i32) -> io::Result<Self> {
        let status = fs::read(format!("/proc/{pid}/status"))?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap_or_default();
        let mut ids = line.split_whitespace().map(str::parse);
        match (ids.next(), ids.next()) {
            (Some(Ok(real)), Some(Ok(effective))) => Ok(Self { real, effective }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Whether the process runs as this user, or in a user namespace that this user made, as a rootless container does.
pub fn belongs_to(pid: i32, uid: u32) -> io::Result<bool> {
    if Users::of(pid)?.effective == uid {
        return Ok(true);
    }
    match maker_of_namespace(pid) {
        // A daemon that is not root cannot see another user's namespaces. So check the process's parent, which
        // for a container is its runtime.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            Ok(Users::of(Stat::read(pid)?.parent)?.effective == uid)
        }
        maker => Ok(maker? == Some(uid)),
    }
}

/// Returns the user who made the outermost user namespace around the process, or `None` if the process is in
/// the same user namespace as we are.
fn maker_of_namespace(pid: i32) -> io::Result<Option<u32>> {
    let ours = fs::metadata("/proc/self/ns/user")?.ino();
    let mut namespace = File::open(format!("/proc/{pid}/ns/user"))?;
    let mut maker = None;
    while namespace.metadata()?.ino() != ours {
        let mut uid: libc::uid_t = 0;
        // SAFETY: this request writes one `uid_t` at the address that it is given.
        if unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut uid) } < 0 {
            return Err(io::Error::last_os_error());
        }
        maker = Some(uid);
        // SAFETY: this request takes no argument.
        let parent = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) };
        if parent < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the request has returned a new descriptor, which nothing else owns.
        namespace = unsafe { File::from_raw_fd(parent) };
    }
    Ok(maker)
}

/// Lists the processes that pass `is_candidate` and have not ended. The filter runs first, which saves reading
/// a file for each process that it rules out.
pub fn living(is_candidate: impl Fn(i32) -> bool) -> io::Result<Vec<Stat>> {
    let mut living = Vec::new();
    for pid in pids()?.filter(|pid| is_candidate(*pid)) {
        if let Some(stat) = unless_short(Stat::read(pid))?
            && !stat.is_dead
        {
            living.push(stat);
        }
    }
    Ok(living)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_name_cannot_shift_the_fields(name in "[ ()SZ1a\n]{0,15}") {
            let line = format!("7 ({name}) S 1 8 9 0 -1 4194560 1 2 3 4 5 6 7 8 20 0 1 0 4242 100 200\n");
            let stat = Stat { pid: 7, name, is_dead: false, parent: 1, group: 8, session: 9, started: 4242 };
            prop_assert_eq!(Stat::parse(&line), Some(stat));
        }
    }
}
