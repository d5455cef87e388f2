//! The plugins that one run of the host has seen.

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
/// How often one attempt to register can wait for a timeout.
const WAITS_PER_ATTEMPT: u32 = 3;

pub struct Session {
    pub subjects: Vec<Subject>,
    /// When the latest plugin appeared.
    pub newest_at: Instant,
    arriving: usize,
    arrivals: u64,
    inbox: Sender<News>,
    news: Receiver<News>,
    admission: Admission,
    host: Host,
}

impl Session {
    pub fn start(admission: &Admission) -> Result<Self> {
        let (inbox, news) = unbounded();
        let host = Host::start(admission, &inbox)?;
        Ok(Self {
            subjects: Vec::new(),
            newest_at: Instant::now(),
            arriving: 0,
            arrivals: 0,
            inbox,
            news,
            admission: admission.clone(),
            host,
        })
    }

    /// Follows the plugins until `is_done` or for `patience`, and then waits for the attempts to register that are
    /// under way.
    pub fn follow(&mut self, patience: Duration, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        let began = Instant::now();
        loop {
            self.look()?;
            // The limit covers one whole attempt. A plugin that keeps making new attempts is not waited for.
            let limit = if self.arriving == 0 {
                patience
            } else {
                patience + WAITS_PER_ATTEMPT * self.admission.timeout
            };
            if began.elapsed() > limit || self.arriving == 0 && is_done(self) {
                return self.look();
            }
        }
    }

    /// Takes in what happens during a short while.
    pub fn look(&mut self) -> Result<()> {
        // The sockets are fetched first, so that the news of each handshake that they report is taken in below.
        let sockets = self.host.manager.sockets()?;
        let until = Instant::now() + LOOK_PERIOD;
        let due = self.news.len();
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
            let index = self.index_of(&stand_in).unwrap_or_else(|| self.add(Subject::new(stand_in, 0)));
            self.subjects[index].note_handshake(report);
        }
        ensure!(!self.admission.cancel.is_cancelled(), "the check was interrupted");
        ensure!(
            self.subjects.len() <= MAX_PLUGINS,
            "more than {MAX_PLUGINS} plugins have come forward; check them a few at a time"
        );
        Ok(())
    }

    /// Stops the host, and closes its connections.
    pub fn end(mut self) -> Vec<Subject> {
        for subject in &mut self.subjects {
            subject.arrival.contact = None;
        }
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

    /// Records an attempt to register. The latest attempt counts, as under kubelet.
    fn note_arrival(&mut self, arrival: Arrival) {
        self.arrivals += 1;
        let number = self.arrivals;
        let inbox = self.inbox.clone();
        if let Some(Contact::Device(plugin)) = &arrival.contact {
            let deliver = move |item| tell(&inbox, News::Listed(number, item));
            plugin.connection.subscribe(&LIST_AND_WATCH, &Empty::new(), deliver);
        }
        match self.index_of(&arrival) {
            Some(index) => self.subjects[index].replace(arrival, number),
            None => {
                self.add(Subject::new(arrival, number));
            }
        }
    }

    /// Finds the subject that an arrival belongs to. Some plugins pick a new socket for each Register call, so on
    /// that route plugins are told apart by name.
    fn index_of(&self, new: &Arrival) -> Option<usize> {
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
