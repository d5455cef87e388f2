//! Blocks a thread until a call has ended, its time is up, or it is cancelled.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crossbeam_channel::{Sender, after, bounded, select};

use super::CallError;
use crate::base::threads::{Cancel, note_hand_off};

/// A call that has had no answer for this long shows in `nodeplug status`.
const SLOW_CALL: Duration = Duration::from_secs(2);

struct Alarm(Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if self.0.try_send(()).is_ok() {
            note_hand_off("news of a call");
        }
    }
}

/// Polls `call` on this thread. Giving up drops the future, which ends the call.
/// `when_slow` runs once if the call is still under way after [`SLOW_CALL`].
///
/// gRPC has the deadline too, but its timers wait by the wall clock, and so stop for as long as that is set back.
pub fn await_call<T>(
    method: &'static str,
    call: impl Future<Output = Result<T, CallError>>,
    timeout: Duration,
    cancel: &Cancel,
    mut when_slow: impl FnMut(),
) -> Result<T, CallError> {
    let (alarm, woken) = bounded(1);
    let waker = Waker::from(Arc::new(Alarm(alarm)));
    let mut call = pin!(call);
    let is_slow = after(SLOW_CALL);
    let is_late = after(timeout);
    let mut has_time = true;
    while !cancel.is_cancelled() {
        if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        if !has_time {
            return Err(CallError::TimedOut { method, timeout });
        }
        select! {
            recv(woken) -> _ => {}
            recv(is_slow) -> _ => when_slow(),
            recv(is_late) -> _ => has_time = false,
            recv(cancel.signal()) -> _ => {}
        }
    }
    Err(CallError::Cancelled { method })
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[test]
    fn a_call_times_out_without_grpcs_help_unless_its_answer_is_there() {
        let never = Cancel::never();
        let silent = await_call::<()>("Get", pending(), Duration::from_millis(1), &never, || {});
        assert_eq!(silent.unwrap_err().to_string(), "Get got no answer within 1ms");
        assert_eq!(await_call("Get", ready(Ok(7)), Duration::ZERO, &never, || {}).unwrap(), 7);
    }
}
