//! Restarts the host, and sees whether each plugin comes back as it was.

use std::time::{Duration, Instant};

use anyhow::Result;
use humantime::format_duration;

use super::admission::Arrival;
use super::rules::Rule;
use super::session::Session;
use super::subject::Subject;
use super::{Check, expectations, roughly};
use crate::check::rules::Violation;

/// Finds the same plugin under the next host: the plugin at its socket, or else a plugin of its name.
pub fn successor<'a>(earlier: &Subject, later: &'a [Subject]) -> Option<&'a Subject> {
    let is_at_socket = |subject: &Subject| subject.arrival.socket == earlier.arrival.socket;
    later
        .iter()
        .filter(|subject| is_same(earlier, subject))
        .max_by_key(|subject| (subject.serves(), is_at_socket(subject)))
}

fn is_same(one: &Subject, other: &Subject) -> bool {
    let Arrival { identity, socket, .. } = &one.arrival;
    let other = &other.arrival;
    let has_same_name =
        identity.plugin_type == other.identity.plugin_type && identity.name == other.identity.name;
    *socket == other.socket || has_same_name
}

impl Check<'_> {
    /// Returns the plugins of the old host, with their verdicts, and the new host.
    pub(super) fn restart_host(&mut self, old: Session) -> Result<(Vec<Subject>, Session)> {
        let awaited: Vec<_> =
            (0..old.subjects.len()).filter(|&index| old.subjects[index].is_registered()).collect();
        let mut subjects = old.end();
        let mut session = Session::start(&self.admission)?;
        let began = Instant::now();
        let mut returns = vec![None::<Duration>; awaited.len()];
        let mut how = "";
        let had_expected = expectations(self.config, &subjects).is_ok();
        // A command that exits is started once more, as its DaemonSet would do.
        for is_last in [false, true] {
            session.follow(self.config.timeout, |Session { subjects: later, .. }| {
                for (&index, back) in awaited.iter().zip(&mut returns) {
                    let is_back = successor(&subjects[index], later).is_some_and(Subject::serves);
                    if back.is_none() && is_back {
                        *back = Some(began.elapsed());
                    }
                }
                let has_expected = !had_expected || expectations(self.config, later).is_ok();
                returns.iter().all(Option::is_some) && has_expected || self.command.ending().is_some()
            })?;
            if is_last || self.command.ending().is_none() {
                break;
            }
            self.command.start_again()?;
            returns.fill(None);
            how = ", once its command has exited and been started again";
        }
        session.follow(self.config.settle, |_| self.command.ending().is_some())?;

        let waited = format_duration(self.config.timeout);
        for (&index, back) in awaited.iter().zip(returns) {
            let again = successor(&subjects[index], &session.subjects);
            let verdicts = &mut subjects[index].arrival.verdicts;
            let judgement = match (self.command.ending(), back, again) {
                (Some(ending), ..) => Err(format!("after the host's restart, {ending}")),
                (_, Some(took), _) => {
                    Ok(format!("it is back {} after the host's restart{how}", roughly(took)))
                }
                (_, _, Some(again)) => Err(format!("after the host's restart, {}", again.trouble())),
                _ => Err(format!("it is not back {waited} after the host's restart")),
            };
            for (rule, reason) in again
                .iter()
                .filter(|_| judgement.is_ok())
                .flat_map(|subject| subject.arrival.verdicts.failures())
            {
                verdicts.judge(rule, Err(Violation(format!("after the host's restart, {reason}"))));
            }
            verdicts.judge(Rule::Restart, judgement.map_err(Violation));
        }
        if let Err(lack) = expectations(self.config, &session.subjects) {
            self.verdicts.judge(Rule::Expect, Err(Violation(format!("after the host's restart, {lack}"))));
        }
        if let Some(late) =
            session.subjects.iter().find(|subject| !subjects.iter().any(|known| is_same(known, subject)))
        {
            let socket = late.arrival.socket.display();
            let reason = format!("the plugin at {socket} came too late to be checked; raise --settle");
            self.verdicts.judge(Rule::Registers, Err(Violation(reason)));
        }
        Ok((subjects, session))
    }
}
