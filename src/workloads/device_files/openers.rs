//! Finds the processes that have device files open. The kernel keeps no such list, so it reads every process's
//! descriptors.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{RawDir, readlinkat_raw};

use super::{SoleFile, nvidia};
use crate::base::linux::processes::{Stat, Users};
use crate::workloads::jobs::DeviceNumber;

/// A program opens its devices early, and so has them among its first descriptors.
const MAX_DESCRIPTORS: usize = 4096;
/// A look ends after this time, so that a user with millions of descriptors cannot hold up every request.
const LONGEST_LOOK: Duration = Duration::from_secs(1);

/// A process that has a file open.
pub struct Opener {
    pub file: SoleFile,
    pub process: Stat,
    pub uid: u32,
}

/// Looks at the processes with these `pids`. One that cannot be looked at is left out.
pub fn find_openers(files: &[SoleFile], pids: impl IntoIterator<Item = i32>) -> Vec<Opener> {
    let deadline = Instant::now() + LONGEST_LOOK;
    let outside_dev = files.iter().filter(|file| !file.path.starts_with("/dev"));
    let other_paths: HashSet<_> = outside_dev.filter_map(|file| fs::canonicalize(&file.path).ok()).collect();
    let mut openers = Vec::new();
    for pid in pids {
        if Instant::now() > deadline {
            log::warn!(
                "the search for processes that use devices has stopped at process {pid}, after {LONGEST_LOOK:?}"
            );
            break;
        }
        let Ok(open) = open_devices(pid, &other_paths) else { continue };
        for file in files.iter().filter(|file| open.contains(&file.number) && is_in_use(pid, file)) {
            if let (Ok(process), Ok(users)) = (Stat::read(pid), Users::of(pid)) {
                openers.push(Opener { file: file.clone(), process, uid: users.real });
            }
        }
    }
    openers
}

/// The devices that a process has open under `/dev` or at one of the `other_paths`. No other file is looked at, since
/// that could hang on a server that is down.
fn open_devices(pid: i32, other_paths: &HashSet<PathBuf>) -> io::Result<BTreeSet<DeviceNumber>> {
    let path = PathBuf::from(format!("/proc/{pid}/fd"));
    let dir = File::open(&path)?;
    let mut names = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&dir, &mut names);
    let mut target = [0; 512];
    let mut numbers = BTreeSet::new();
    // The directory begins with `.` and `..`.
    for _ in 0..MAX_DESCRIPTORS + 2 {
        let Some(entry) = entries.next().transpose()? else { break };
        let name: &CStr = entry.file_name();
        if name.to_bytes().starts_with(b".") {
            continue;
        }
        let Ok(length) = readlinkat_raw(&dir, name, &mut target[..]) else { continue };
        let target = Path::new(OsStr::from_bytes(&target[..length]));
        let is_under_dev = target.starts_with("/dev") && target != Path::new("/dev/null");
        if is_under_dev || other_paths.contains(target) {
            numbers.extend(DeviceNumber::at(&path.join(OsStr::from_bytes(name.to_bytes()))));
        }
    }
    Ok(numbers)
}

/// NVIDIA's libraries open the file of every GPU, even to list them. A process that works on a GPU also maps its file.
fn is_in_use(pid: i32, file: &SoleFile) -> bool {
    if !nvidia::is_gpu_file(&file.path) {
        return true;
    }
    let Ok(maps) = File::open(format!("/proc/{pid}/maps")) else { return false };
    let mut lines = BufReader::new(maps).split(b'\n').map_while(Result::ok);
    lines.any(|line| line.ends_with(file.path.as_os_str().as_bytes()))
}
