//! The answers to `nodeplug history` and `nodeplug usage`.

use super::{Control, json};
use crate::base::timestamp::Timestamp;
use crate::rpc::protos::control::{HistoryRequest, HistoryResponse};
use crate::rpc::{Code, Status};
use crate::store::history::Filter;

/// The most grants that have ended in one answer.
pub const HISTORY_PAGE: u32 = 1000;

impl Control {
    pub(super) fn history_page(&self, request: HistoryRequest) -> Result<HistoryResponse, Status> {
        let before = request.before;
        let count = request.count.clamp(1, HISTORY_PAGE) as usize;
        let current = if before.is_none() { self.grants.current_holds()? } else { Vec::new() };
        // One more than was asked for shows whether another page follows.
        let mut holds = self.history.page(&filter_of(request), current, before, count + 1).map_err(failed)?;
        let mut next = None;
        if holds.iter().filter(|hold| hold.number.is_some()).count() > count {
            holds.pop();
            next = holds.last().and_then(|hold| hold.number);
        }
        let items = holds.into_iter().map(json).collect::<Result<_, _>>()?;
        Ok(HistoryResponse { items, next, ..Default::default() })
    }

    pub(super) fn usage(&self, request: HistoryRequest) -> Result<HistoryResponse, Status> {
        let sums = self.history.usage(filter_of(request), self.grants.current_holds()?).map_err(failed)?;
        Ok(HistoryResponse {
            items: sums.into_iter().map(json).collect::<Result<_, _>>()?,
            ..Default::default()
        })
    }
}

fn filter_of(request: HistoryRequest) -> Filter {
    let HistoryRequest { name, user, resource, device, since_millis, until_millis, .. } = request;
    let since = since_millis.map(Timestamp::from_unix_millis);
    Filter { name, user, resource, device, since, until: until_millis.map(Timestamp::from_unix_millis) }
}

fn failed(error: anyhow::Error) -> Status {
    Status::new(Code::FAILED_PRECONDITION, format!("{error:#}"))
}
