//! The BPF program by which the kernel keeps a job from the devices that are not its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::LazyLock;

use super::Cgroup;
use crate::base::files::is_shortage;

/// What the kernel knows a device by, whatever files lead to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct DeviceNumber {
    pub is_block: bool,
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    /// Returns the number of the device at `path`, following links, or `None` if that is not a device file.
    pub fn at(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        let is_block = file.file_type().is_block_device();
        let major = rustix::fs::major(file.rdev());
        let minor = rustix::fs::minor(file.rdev());
        (is_block || file.file_type().is_char_device()).then_some(Self { is_block, major, minor })
    }

    /// The first of the devices that have its type and major number.
    pub fn family(self) -> Self {
        Self { minor: 0, ..self }
    }

    /// Packs the type, the major number and the minor number into one value, in the same way as the BPF program
    /// does.
    fn key(self) -> u64 {
        let kind = if self.is_block { BLOCK_DEVICE } else { CHARACTER_DEVICE };
        kind << (MAJOR_BITS + MINOR_BITS) | u64::from(self.major) << MINOR_BITS | u64::from(self.minor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rights {
    None,
    Read,
    All,
}

/// The devices that a job may use. A device that the filter does not name is limited only by its file's mode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub devices: BTreeMap<DeviceNumber, Rights>,
    /// Every device of these families is denied, unless `devices` names it.
    pub denied_families: BTreeSet<DeviceNumber>,
}

// The rest of this file follows the kernel's `bpf.h`, and RFC 9669 for the instructions.
const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// A program with this flag replaces the previous program in one step. A job inside the job gets its own
/// program in place of the outer job's, and systemd's programs further up still apply.
const ALLOW_OVERRIDE: u32 = 1;
const BLOCK_DEVICE: u64 = 1;
const CHARACTER_DEVICE: u64 = 2;
const ACCESS_READ: i32 = 2 << 16;
const ACCESS_WRITE: i32 = 4 << 16;
const MAJOR_BITS: i32 = 12;
const MINOR_BITS: i32 = 20;

// The offsets of the three words in the program's context. The first has the access above the device's type.
const ACCESS_AND_TYPE_OFFSET: i16 = 0;
const MAJOR_OFFSET: i16 = 4;
const MINOR_OFFSET: i16 = 8;
const TYPE_MASK: i32 = 0xffff;

// What the program returns.
const DENY: i32 = 0;
const ALLOW: i32 = 1;

// The instruction codes.
const LOAD_WORD: u8 = 0x61;
const LOAD_CONSTANT: u8 = 0x18;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const AND: u8 = 0x57;
const OR_REGISTER: u8 = 0x4f;
const SHIFT_LEFT: u8 = 0x67;
const SHIFT_RIGHT: u8 = 0x77;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const SKIP_UNLESS_EQUAL: u8 = 0x5d;
const EXIT: u8 = 0x95;

// The registers.
const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const ACCESS: u8 = 2;
const KEY: u8 = 3;
const SCRATCH: u8 = 4;

#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

impl Instruction {
    fn new(code: u8, target: u8, source: u8, offset: i16, value: i32) -> Self {
        let registers =
            if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
        Self { code, registers, offset, value }
    }

    fn with_value(code: u8, target: u8, value: i32) -> Self {
        Self::new(code, target, 0, 0, value)
    }
}

#[repr(C)]
struct LoadRequest {
    program_type: u32,
    length: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct AttachRequest {
    cgroup: i32,
    program: i32,
    attach_type: u32,
    flags: u32,
}

impl Filter {
    pub fn is_supported() -> bool {
        Self::obstacle().is_none()
    }

    /// Returns the reason why this process can never load a filter, if there is one.
    pub(super) fn obstacle() -> Option<&'static str> {
        static OBSTACLE: LazyLock<Option<String>> = LazyLock::new(|| {
            // A shortage does not count, because it passes. It must fail one job, and not leave all later jobs
            // unconfined.
            let cause = Filter::default().load().err().filter(|cause| !is_shortage(cause))?;
            Some(format!("cannot load a device filter: {cause}"))
        });
        OBSTACLE.as_deref()
    }

    /// Replaces the cgroup's filter. It stays in force while the daemon is down.
    pub fn attach(&self, cgroup: &Cgroup) -> io::Result<()> {
        let directory = File::open(cgroup.path())?;
        let program = self.load()?;
        let request = AttachRequest {
            cgroup: directory.as_raw_fd(),
            program: program.as_raw_fd(),
            attach_type: ATTACH_CGROUP_DEVICE,
            flags: ALLOW_OVERRIDE,
        };
        // SAFETY: the request has the layout of this command, and holds no address.
        unsafe { bpf(PROG_ATTACH, &request) }.map(drop)
    }

    fn load(&self) -> io::Result<OwnedFd> {
        let program = self.compile();
        let request = LoadRequest {
            program_type: PROG_TYPE_CGROUP_DEVICE,
            length: program.len().try_into().map_err(io::Error::other)?,
            instructions: program.as_ptr() as u64,
            licence: c"".as_ptr() as u64,
        };
        // SAFETY: the request has the layout of this command, and both of its addresses outlive the call.
        let descriptor = unsafe { bpf(PROG_LOAD, &request) }?;
        // SAFETY: this command returns a new descriptor, which nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn compile(&self) -> Vec<Instruction> {
        // Put the device's key together in `KEY`, as `DeviceNumber::key` does.
        let mut program = vec![
            Instruction::new(LOAD_WORD, ACCESS, CONTEXT, ACCESS_AND_TYPE_OFFSET, 0),
            Instruction::new(COPY, KEY, ACCESS, 0, 0),
            Instruction::with_value(AND, KEY, TYPE_MASK),
            Instruction::with_value(SHIFT_LEFT, KEY, MAJOR_BITS),
            Instruction::new(LOAD_WORD, SCRATCH, CONTEXT, MAJOR_OFFSET, 0),
            Instruction::new(OR_REGISTER, KEY, SCRATCH, 0, 0),
            Instruction::with_value(SHIFT_LEFT, KEY, MINOR_BITS),
            Instruction::new(LOAD_WORD, SCRATCH, CONTEXT, MINOR_OFFSET, 0),
            Instruction::new(OR_REGISTER, KEY, SCRATCH, 0, 0),
        ];
        for (device, rights) in &self.devices {
            program.extend(rule(device.key(), *rights));
        }
        program.push(Instruction::with_value(SHIFT_RIGHT, KEY, MINOR_BITS));
        for family in &self.denied_families {
            program.extend(rule(family.key() >> MINOR_BITS, Rights::None));
        }
        program.extend([Instruction::with_value(SET, RESULT, ALLOW), Instruction::with_value(EXIT, 0, 0)]);
        program
    }
}

/// Ends the program with a verdict if the device has this `key`. Making a device's file is always allowed.
fn rule(key: u64, rights: Rights) -> [Instruction; 7] {
    let denied = match rights {
        Rights::None => ACCESS_READ | ACCESS_WRITE,
        Rights::Read => ACCESS_WRITE,
        Rights::All => 0,
    };
    [
        // A constant of 64 bits takes two instructions, one for each half.
        Instruction::with_value(LOAD_CONSTANT, SCRATCH, key as i32),
        Instruction::with_value(0, 0, (key >> 32) as i32),
        // For any other device, skip the four remaining instructions of this rule.
        Instruction::new(SKIP_UNLESS_EQUAL, KEY, SCRATCH, 4, 0),
        Instruction::with_value(SET, RESULT, DENY),
        Instruction::new(SKIP_IF_ANY_BIT, ACCESS, 0, 1, denied),
        Instruction::with_value(SET, RESULT, ALLOW),
        Instruction::with_value(EXIT, 0, 0),
    ]
}

/// # Safety
///
/// `request` must have the layout that `command` expects, and every address in it must be valid.
unsafe fn bpf<Request>(command: libc::c_int, request: &Request) -> io::Result<i32> {
    // SAFETY: the caller vouches for the request, and the kernel takes the fields past its size as zero.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(request), size_of::<Request>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
