//! How many grants, waiting requests and containers each user may have, so that no user can shut another out.

use std::collections::HashMap;

use crate::base::linux::users::is_admin;

pub struct Limits {
    /// The limit for root and the daemon's user together. What members have does not count against it.
    admins: usize,
    each_member: usize,
    all_members: usize,
    what: &'static str,
}

pub const GRANTS: Limits = Limits { admins: 16_384, each_member: 1024, all_members: 16_384, what: "grants" };
/// A user may wait with half of the requests that the control socket allows them. That leaves room for the releases
/// that they wait for.
pub const WAITING: Limits =
    Limits { admins: 512, each_member: 256, all_members: 2048, what: "waiting requests" };
/// Each container takes one of the daemon's descriptors.
pub const CONTAINERS: Limits =
    Limits { admins: usize::MAX, each_member: 1024, all_members: 4096, what: "running containers" };

/// How many of one thing each user has.
#[derive(Default)]
pub struct Tally {
    admins: usize,
    members: HashMap<u32, usize>,
    all_members: usize,
}

impl Tally {
    pub fn add(&mut self, uid: u32) {
        if is_admin(uid) {
            self.admins += 1;
        } else {
            *self.members.entry(uid).or_default() += 1;
            self.all_members += 1;
        }
    }

    pub fn subtract(&mut self, uid: u32) {
        if is_admin(uid) {
            self.admins -= 1;
        } else if let Some(count) = self.members.remove(&uid) {
            if count > 1 {
                self.members.insert(uid, count - 1);
            }
            self.all_members -= 1;
        }
    }

    /// Why this user may not have one more.
    pub fn refusal(
        &self,
        uid: u32,
        Limits { admins, each_member, all_members, what }: &Limits,
    ) -> Option<String> {
        if is_admin(uid) {
            (self.admins >= *admins)
                .then(|| format!("root and the daemon's user have {admins} {what} already"))
        } else if self.members.get(&uid).is_some_and(|count| count >= each_member) {
            Some(format!("you have {each_member} {what} already"))
        } else {
            (self.all_members >= *all_members)
                .then(|| format!("the members have {all_members} {what} already"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_uses_up_only_their_own() {
        let limits = Limits { admins: 1, each_member: 2, all_members: 3, what: "things" };
        let alice = 4_000_001;
        let bob = 4_000_002;
        let mut tally = Tally::default();
        let is_refused = |tally: &Tally| [0, alice, bob].map(|uid| tally.refusal(uid, &limits).is_some());
        tally.add(alice);
        tally.add(alice);
        assert_eq!(is_refused(&tally), [false, true, false]);
        tally.add(bob);
        assert_eq!(is_refused(&tally), [false, true, true]);
        tally.subtract(alice);
        tally.add(0);
        assert_eq!(is_refused(&tally), [true, false, false]);
    }
}
