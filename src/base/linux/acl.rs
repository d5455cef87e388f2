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

// The rights of an entry. A file's mode has the same three bits for each class of users.
pub const READ: u16 = 0o4;
const WRITE: u16 = 0o2;
pub const SEARCH: u16 = 0o1;
const ALL_RIGHTS: u16 = READ | WRITE | SEARCH;

// Where the rights of each class of users are in a file's mode.
const OWNER_SHIFT: u16 = 6;
const GROUP_SHIFT: u16 = 3;
const OTHERS_SHIFT: u16 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guest {
    User(u32),
    Group(u32),
}

/// The kernel's `posix_acl_xattr_entry`.
struct Entry {
    tag: u16,
    rights: u16,
    /// The user or group that a `NAMED_USER` or `NAMED_GROUP` entry is for.
    id: u32,
}

/// Gives the file this `mode`, and gives the `guest` these `rights` too.
pub fn admit(path: &Path, mode: u16, guest: Guest, rights: u16) -> io::Result<()> {
    let rights_at = |shift: u16| (mode >> shift) & ALL_RIGHTS;
    let mut entries = [
        Entry { tag: OWNER, rights: rights_at(OWNER_SHIFT), id: NO_ID },
        Entry { tag: OWNING_GROUP, rights: rights_at(GROUP_SHIFT), id: NO_ID },
        Entry { tag: MASK, rights: rights_at(GROUP_SHIFT) | rights, id: NO_ID },
        Entry { tag: OTHERS, rights: rights_at(OTHERS_SHIFT), id: NO_ID },
        match guest {
            Guest::User(uid) => Entry { tag: NAMED_USER, rights, id: uid },
            Guest::Group(gid) => Entry { tag: NAMED_GROUP, rights, id: gid },
        },
    ];
    // The kernel takes the entries only in the order of their tags.
    entries.sort_unstable_by_key(|entry| entry.tag);
    let mut value = VERSION.to_le_bytes().to_vec();
    for Entry { tag, rights, id } in entries {
        value.extend(tag.to_le_bytes());
        value.extend(rights.to_le_bytes());
        value.extend(id.to_le_bytes());
    }
    Ok(setxattr(path, ATTRIBUTE, &value, XattrFlags::empty())?)
}
