//! Shares what a socket can take among its users, so that none of them can shut another out.

use std::sync::Arc;

use crate::base::linux::users::is_admin;
use crate::base::threads::{Quota, Share};

/// Members are counted in a table of this fixed size, which needs no lock. Two members share a row only if
/// their IDs differ by a multiple of this prime.
const ROWS: usize = 509;

#[derive(Clone, Copy)]
pub struct Limits {
    /// For root and the daemon's user. No member can use any of it.
    pub admins: usize,
    pub each_member: usize,
    pub all_members: usize,
}

#[derive(Clone)]
pub struct Allowance {
    admins: Quota,
    all_members: Quota,
    each_member: Arc<[Quota]>,
}

/// A part of an allowance, which is returned when this is dropped.
pub struct Taken {
    _own: Share,
    _of_all_members: Option<Share>,
}

/// The limit that leaves no room.
#[derive(Debug, PartialEq)]
pub enum Reached {
    Own,
    AllMembers,
}

impl Allowance {
    pub fn new(limits: Limits) -> Self {
        Self {
            admins: Quota::new(limits.admins),
            all_members: Quota::new(limits.all_members),
            each_member: (0..ROWS).map(|_| Quota::new(limits.each_member)).collect(),
        }
    }

    pub fn take(&self, uid: u32, amount: usize) -> Result<Taken, Reached> {
        if is_admin(uid) {
            let own = self.admins.take(amount).ok_or(Reached::Own)?;
            return Ok(Taken { _own: own, _of_all_members: None });
        }
        let own = self.each_member[uid as usize % ROWS].take(amount).ok_or(Reached::Own)?;
        let of_all_members = self.all_members.take(amount).ok_or(Reached::AllMembers)?;
        Ok(Taken { _own: own, _of_all_members: Some(of_all_members) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_use_up_only_their_own_and_never_roots() {
        let allowance = Allowance::new(Limits { admins: 1, each_member: 2, all_members: 3 });
        let alice = 4_000_001;
        let bob = 4_000_002;
        let of_alice = allowance.take(alice, 2).unwrap();
        assert_eq!(allowance.take(alice, 1).err(), Some(Reached::Own));
        let _of_bob = allowance.take(bob, 1).unwrap();
        assert_eq!(allowance.take(bob, 1).err(), Some(Reached::AllMembers));
        assert!(allowance.take(0, 1).is_ok());
        drop(of_alice);
        assert!(allowance.take(bob, 1).is_ok());
    }
}
