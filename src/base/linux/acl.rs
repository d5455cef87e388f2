//! POSIX ACLs, which open a file to one more user or group without making them its owner.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, setxattr};

// The attribute's layout, from the kernel's `posix_acl_xattr.h` and `posix_acl.h`.
const ATTRIBUTE: &str = "system.posix_acl_access";
const VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const NO_ID: u32 = u32::MAX;

pub const READ: u16 = 4;
pub const SEARCH: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guest {
    User(u32),
    Group(u32),
}

/// Gives the file this `mode`, and gives the `guest` these `rights` too.
pub fn admit(path: &Path, mode: u16, guest: Guest, rights: u16) -> io::Result<()> {
    let group_rights = mode >> 3 & 7;
    let mut entries = [
        (OWNER, mode >> 6 & 7, NO_ID),
        (OWNING_GROUP, group_rights, NO_ID),
        (MASK, group_rights | rights, NO_ID),
        (OTHERS, mode & 7, NO_ID),
        match guest {
            Guest::User(uid) => (NAMED_USER, rights, uid),
            Guest::Group(gid) => (NAMED_GROUP, rights, gid),
        },
    ];
    // The kernel takes the entries only in the order of their tags.
    entries.sort_unstable();
    let mut value = VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        value.extend(tag.to_le_bytes());
        value.extend(rights.to_le_bytes());
        value.extend(id.to_le_bytes());
    }
    Ok(setxattr(path, ATTRIBUTE, &value, XattrFlags::empty())?)
}
