//! Keeps the history's file within its bounds.
//!
//! One user's grants of one span form a *group*. A full history drops the oldest grant of its largest group. So a
//! script that acquires in a loop pushes out neither other users' grants nor its own user's long ones.

use anyhow::Result;
use rusqlite::Connection;

/// One commit deletes no more grants, so that a much lower bound does not hold the thread up.
const MAX_DELETED_AT_ONCE: i64 = 2000;

pub struct Bounds {
    pub grants: u32,
    pub events: usize,
}

impl Bounds {
    /// Returns whether the file still has more grants than its bound.
    pub(super) fn enforce(&self, history: &Connection) -> Result<bool> {
        history
            .prepare_cached("DELETE FROM events WHERE number <= (SELECT max(number) FROM events) - ?")?
            .execute([i64::try_from(self.events)?])?;

        let mut select = history.prepare_cached("SELECT coalesce(sum(size), 0) FROM groups")?;
        let grants: i64 = select.query_row([], |row| row.get(0))?;
        let excess = grants - i64::from(self.grants);
        let mut delete = history.prepare_cached(
            "DELETE FROM holds WHERE number = (
                 SELECT min((SELECT min(number) FROM holds WHERE uid = groups.uid AND span = groups.span))
                 FROM groups WHERE size = (SELECT max(size) FROM groups)
             )",
        )?;
        for _ in 0..excess.min(MAX_DELETED_AT_ONCE) {
            delete.execute([])?;
        }
        Ok(excess > MAX_DELETED_AT_ONCE)
    }
}
