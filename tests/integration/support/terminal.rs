//! A pseudo-terminal. It is also a device of one test alone, which needs no root to make.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use super::{Host, Process, command};

pub struct Terminal {
    /// What a program opens.
    pub path: PathBuf,
    /// It gives what the program has written, and takes keys.
    pub screen: File,
}

impl Terminal {
    pub fn new() -> Self {
        let screen = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&screen).unwrap();
        let path = OsStr::from_bytes(ptsname(&screen, Vec::new()).unwrap().as_bytes()).into();
        Self { path, screen: screen.into() }
    }

    pub fn open(&self) -> File {
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&self.path).unwrap()
    }

    /// Starts a process that keeps the device open.
    pub fn sleeper(&self, host: &Host) -> Process {
        Process::spawn(command("sleep", &["600"]).stdin(self.open()), &host.scratch(""))
    }
}
