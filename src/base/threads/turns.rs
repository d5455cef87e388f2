//! Lets each member have only a few costly requests worked on at once.
//!
//! The owner threads answer in order. Without turns, everyone would wait behind one member's hundreds of lists.

use std::sync::OnceLock;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::tell;
use crate::base::linux::users::is_admin;

const AT_ONCE: usize = 2;
/// Two members share their turns only if their IDs differ by a multiple of this prime.
const ROWS: usize = 61;

/// Each row is a channel with room for [`AT_ONCE`] messages. A message in it is a turn that is taken. A row is
/// made when it is first needed.
pub struct Turns(Vec<OnceLock<(Sender<()>, Receiver<()>)>>);

/// A turn that is taken. It ends when it is dropped.
pub struct Turn<'a>(&'a Receiver<()>);

impl Default for Turns {
    fn default() -> Self {
        Self(vec![OnceLock::new(); ROWS])
    }
}

impl Turns {
    /// Blocks until it is this user's turn. Root and the daemon's user need no turn.
    pub fn wait(&self, uid: u32) -> Option<Turn<'_>> {
        if is_admin(uid) {
            return None;
        }
        let (take, give_back) = self.row(uid);
        tell(take, ());
        Some(Turn(give_back))
    }

    fn row(&self, uid: u32) -> &(Sender<()>, Receiver<()>) {
        self.0[uid as usize % ROWS].get_or_init(|| bounded(AT_ONCE))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // This cannot block, because this turn has put a message in the channel.
        let _ = self.0.recv();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_waits_only_for_their_own_requests() {
        let turns = Turns::default();
        let alice = 4_000_001;
        let bob = 4_000_002;
        let is_full = |uid: u32| turns.row(uid).0.is_full();
        let of_alice = [(); AT_ONCE].map(|()| turns.wait(alice));
        assert!(is_full(alice) && !is_full(bob));
        assert!(turns.wait(0).is_none());
        std::thread::scope(|scope| {
            let next = scope.spawn(|| turns.wait(alice).is_some());
            drop(of_alice);
            assert!(next.join().unwrap());
        });
        assert!(!is_full(alice));
    }
}
