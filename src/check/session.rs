//! The plugins that one life of the host has seen.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, Sender, unbounded};

use super::LOOK_PERIOD;
use super::admission::{Admission, Arrival, Contact};
use super::host::{Host, News};
use super::subject::Subject;
use crate::base::threads::tell;
use crate::rpc::protos::device_plugin::{Empty, LIST_AND_WATCH};
use crate::views::Route;

const MAX_PLUGINS: usize = 256;

pub struct Session {
    pub subjects: Vec<Subject>,
    /// When the latest came forward.
    pub newest_at: Instant,
    arriving: usize,
    arrivals: u64,
    inbox: Sender<News>,
    news: Receiver<News>,
    terms: Admission,
    host: Host,
}

impl Session {
    pub fn start(admission: &Admission) -> Result<Self> {
        let ((inbox, news), terms) = (unbounded(), admission.clone());
        let host = Host::start(admission, &inbox)?;
        let (subjects, newest_at) = (Vec::new(), Instant::now());
        Ok(Self { subjects, newest_at, arriving: 0, arrivals: 0, inbox, news, terms, host })
    }

    /// Follows the plugins until `is_done` or for `patience`, and then sees the attempts under way to their end.
    pub fn follow(&mut self, patience: Duration, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        let began = Instant::now();
        loop {
            self.look()?;
            // An attempt waits at most three times. A plugin that keeps making new ones is not waited for.
            let limit = if self.arriving == 0 { patience } else { patience + 3 * self.terms.timeout };
            if began.elapsed() > limit || self.arriving == 0 && is_done(self) {
                return self.look();
            }
        }
    }

    /// Takes in what happens during a short while.
    pub fn look(&mut self) -> Result<()> {
        // First, so that each handshake that is reported has had its news taken in.
        let sockets = self.host.manager.sockets()?;
        let (until, due) = (Instant::now() + LOOK_PERIOD, self.news.len());
        for taken in 0.. {
            match self.news.recv_deadline(until) {
                Ok(news) => self.take(news),
                Err(_) => break,
            }
            if taken >= due && Instant::now() > until {
                break;
            }
        }
        for report in sockets {
            let stand_in = Arrival::new(Default::default(), Route::Watcher, report.path.clone());
            let place = self.place_of(&stand_in).unwrap_or_else(|| self.add(Subject::new(stand_in, 0)));
            self.subjects[place].note_handshake(report);
        }
        ensure!(!self.terms.cancel.is_cancelled(), "the check was interrupted");
        ensure!(
            self.subjects.len() <= MAX_PLUGINS,
            "more than {MAX_PLUGINS} plugins have come forward; check them a few at a time"
        );
        Ok(())
    }

    /// Stops the host, and closes its connections.
    pub fn end(mut self) -> Vec<Subject> {
        self.subjects.iter_mut().for_each(|subject| subject.arrival.contact = None);
        self.subjects
    }

    fn take(&mut self, news: News) {
        match news {
            News::Arriving => self.arriving += 1,
            News::Arrived(arrival) => {
                self.arriving -= 1;
                self.note_arrival(*arrival);
            }
            News::Listed(number, item) => {
                if let Some(subject) = self.subjects.iter_mut().find(|subject| subject.number == number) {
                    subject.lists.note(item, &mut subject.arrival.verdicts);
                }
            }
        }
    }

    /// The latest attempt counts, as under kubelet.
    fn note_arrival(&mut self, arrival: Arrival) {
        self.arrivals += 1;
        let (number, inbox) = (self.arrivals, self.inbox.clone());
        if let Some(Contact::Device(plugin)) = &arrival.contact {
            let deliver = move |item| tell(&inbox, News::Listed(number, item));
            plugin.connection.subscribe(&LIST_AND_WATCH, &Empty::new(), deliver);
        }
        match self.place_of(&arrival) {
            Some(place) => self.subjects[place].replace(arrival, number),
            None => drop(self.add(Subject::new(arrival, number))),
        }
    }

    /// Some plugins pick a new socket for each Register call, so there the name tells them apart.
    fn place_of(&self, new: &Arrival) -> Option<usize> {
        self.subjects.iter().position(|Subject { arrival: known, .. }| match new.route {
            Route::RegisterCall => known.route == new.route && known.identity.name == new.identity.name,
            _ => known.route == new.route && known.socket == new.socket,
        })
    }

    fn add(&mut self, subject: Subject) -> usize {
        self.newest_at = Instant::now();
        self.subjects.push(subject);
        self.subjects.len() - 1
    }
}
