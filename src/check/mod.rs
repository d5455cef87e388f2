//! `nodeplug check`: runs a plugin under a throwaway host, and checks it against kubelet's rules.

mod admission;
mod allocations;
mod api;
mod calls;
mod command;
mod host;
mod lists;
mod preparing;
mod report;
mod restart;
mod root;
mod rules;
mod session;
mod slices;
mod subject;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use humantime::format_duration;

use crate::base::layout::{HOST_SOCKET, Layout};
use crate::base::text::listed;
use crate::base::threads::Cancel;
use crate::check::rules::Violation;
use crate::rpc::{SocketFile, sockets_in};
use admission::{Admission, Arrival, Contact};
use command::PluginCommand;
use preparing::Driver;
use restart::successor;
use rules::{Judgement, Rule, Verdicts};
use session::Session;
use subject::Subject;

pub use api::ScratchApi;
pub use report::Report;
pub use root::Root;

const LOOK_PERIOD: Duration = Duration::from_millis(20);
const CRASH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Config {
    pub root_dir: Option<PathBuf>,
    /// It is empty for a plugin that runs from its manifests.
    pub command: Vec<OsString>,
    /// How many healthy devices each resource must have.
    pub expected: BTreeMap<String, usize>,
    /// The resources whose IDs are meant to share devices.
    pub replicated: Vec<String>,
    pub vendor_cdi_dirs: Vec<PathBuf>,
    /// The name of the Node in the API.
    pub node_name: String,
    pub strict: bool,
    pub timeout: Duration,
    /// How long further plugins are waited for.
    pub settle: Duration,
}

struct Check<'a> {
    config: &'a Config,
    admission: Admission,
    command: PluginCommand,
    api: ScratchApi,
    /// The verdicts on the command as a whole.
    verdicts: Verdicts,
}

/// `command_for` returns the plugin's command, once there is an API for the plugin.
pub fn run(
    config: &Config,
    root: &Root,
    stop: &Cancel,
    command_for: impl FnOnce(&ScratchApi) -> Result<Vec<OsString>>,
) -> Result<Report> {
    let admission = Admission { root: root.path.clone(), timeout: config.timeout, cancel: stop.clone() };
    let mut session = Session::start(&admission)?;
    let api = ScratchApi::start(&config.node_name, &root.path)?;
    let command = PluginCommand::start(&command_for(&api)?, &root.path, &api)?;
    let mut check = Check { config, admission, command, api, verdicts: Verdicts::default() };

    check.await_plugins(&mut session)?;
    check.use_plugins(&mut session)?;
    let ending = check.command.ending();
    let is_running = ending.is_none();
    check.verdicts.judge(
        Rule::KeepsRunning,
        ending.map(Violation).map_or(Ok("it has not ended by itself".to_owned()), Err),
    );
    let (mut subjects, session) = if is_running && session.subjects.iter().any(Subject::is_registered) {
        check.restart_host(session)?
    } else {
        (std::mem::take(&mut session.subjects), session)
    };
    // The host is still there, as it is when a pod is deleted.
    check.stop_plugins(&mut subjects, &session.subjects);
    ensure!(!stop.is_cancelled(), "the check was interrupted");

    check.verdicts.skip_rest([Rule::Stops], "the command has ended");
    for subject in &mut subjects {
        let rules = subject.rules();
        subject.arrival.verdicts.skip_rest(rules, "the command has ended");
    }
    Ok(Report::new(&check.verdicts, subjects.iter().map(|subject| &subject.arrival), config.strict))
}

impl Check<'_> {
    fn await_plugins(&mut self, session: &mut Session) -> Result<()> {
        let Self { config, command, .. } = self;
        loop {
            session.follow(config.timeout, |Session { subjects, .. }| {
                let is_complete =
                    subjects.iter().all(Subject::is_settled) && expectations(config, subjects).is_ok();
                !subjects.is_empty() && is_complete || command.ending().is_some()
            })?;
            let known = session.subjects.len();
            let rest = config.settle.saturating_sub(session.newest_at.elapsed());
            session.follow(rest, |now| now.subjects.len() > known || command.ending().is_some())?;
            if session.subjects.len() == known {
                break;
            }
        }
        let registers = match session.subjects.len() {
            0 => Err(Violation(self.explain_absence())),
            1 => Ok("1 plugin has come forward".to_owned()),
            count => Ok(format!("{count} plugins have come forward")),
        };
        self.verdicts.judge(Rule::Registers, registers);
        if !self.config.expected.is_empty() {
            self.verdicts.judge(Rule::Expect, expectations(self.config, &session.subjects));
        }
        for subject in &mut session.subjects {
            subject.judge_handshake();
        }
        Ok(())
    }

    fn explain_absence(&mut self) -> String {
        let sockets = sockets_in(&Layout::new(&self.admission.root).device_plugins).unwrap_or_default();
        let names = sockets.iter().filter_map(|(path, _)| path.file_name()?.to_str());
        let silent = listed(names.filter(|name| *name != HOST_SOCKET));
        let waited = format_duration(self.config.timeout);
        let absence = match self.command.ending() {
            Some(ending) => format!("{ending}, and no plugin has come forward"),
            None => format!("no plugin has come forward within {waited}"),
        };
        if silent.is_empty() { absence } else { format!("{absence}; device-plugins/ has {silent}") }
    }

    fn use_plugins(&mut self, session: &mut Session) -> Result<()> {
        let mut csi_names = HashSet::new();
        for Subject { arrival, lists, .. } in
            session.subjects.iter_mut().filter(|subject| subject.is_registered())
        {
            let Arrival { identity, verdicts, contact, .. } = arrival;
            match contact {
                Some(Contact::Device(plugin)) => {
                    if let Some(healthy) = lists.healthy.as_ref().filter(|_| lists.is_open()) {
                        calls::allocation(
                            &identity.name,
                            plugin,
                            healthy,
                            self.config,
                            &self.admission,
                            verdicts,
                        );
                    }
                    lists.conclude(self.config.timeout, verdicts);
                }
                Some(Contact::Csi(driver)) => {
                    verdicts.judge(Rule::NodeCapabilities, calls::node_capabilities(driver, &self.admission));
                    let first = csi_names.insert(identity.name.clone()).then(|| "no other has it".to_owned());
                    let taken =
                        || Violation("another instance has the name, and kubelet keeps only one".to_owned());
                    verdicts.judge(Rule::UniqueName, first.ok_or_else(taken));
                }
                Some(Contact::Dra(endpoint)) => {
                    let Self { admission, api, config, .. } = &*self;
                    if let Some((connection, service)) =
                        calls::dra_services(endpoint, &identity.versions, admission, verdicts)
                    {
                        // A driver cannot know a scratch directory beforehand, except through `{root}`.
                        let vendor_dirs =
                            &[&config.vendor_cdi_dirs[..], &[admission.root.join("cdi")]].concat();
                        Driver { name: &identity.name, connection, service, api, admission, vendor_dirs }
                            .check(verdicts);
                    }
                }
                None => {}
            }
        }
        // Take in any stream that has ended during those calls.
        session.look()?;
        let mut may_have_crashed = false;
        for Subject { arrival, .. } in session.subjects.iter_mut().filter(|subject| subject.lists.is_open()) {
            let allocates = arrival.verdicts.failures().all(|(rule, _)| rule != Rule::Allocate);
            if let Some(Contact::Device(plugin)) = arrival.contact.as_ref().filter(|_| allocates) {
                let judgement = calls::unknown_device(plugin, &self.admission);
                may_have_crashed |= judgement.is_err();
                arrival.verdicts.judge(Rule::UnknownDevice, judgement);
            }
        }
        // A plugin's connection closes before its process has ended. Wait for the end, so that a crash is not taken
        // for an exit at the host's restart.
        let began = Instant::now();
        while may_have_crashed && self.command.ending().is_none() && began.elapsed() < CRASH_PATIENCE {
            self.admission.cancel.sleep(LOOK_PERIOD);
        }
        if may_have_crashed { Ok(()) } else { session.look() }
    }

    fn stop_plugins(&mut self, subjects: &mut [Subject], successors: &[Subject]) {
        if self.command.ending().is_some() {
            return;
        }
        let socket_now =
            |subject: &Subject| successor(subject, successors).unwrap_or(subject).arrival.socket.clone();
        let sockets: Vec<_> = subjects
            .iter()
            .map(|subject| Some(socket_now(subject)).filter(|socket| is_socket(socket)))
            .collect();
        let stopped = self.command.stop(self.config.timeout, &self.admission.cancel).map_err(|names| {
            format!("{} after SIGTERM, these still ran: {names}", format_duration(self.config.timeout))
        });
        let stopped =
            self.verdicts.step(Rule::Stops, stopped, |took| format!("{} after SIGTERM", roughly(*took)));
        for (Subject { arrival: Arrival { verdicts, .. }, .. }, socket) in subjects.iter_mut().zip(sockets) {
            match socket {
                _ if stopped.is_none() => verdicts.skip(Rule::RemovesSocket, "stops has failed"),
                None => verdicts.skip(Rule::RemovesSocket, "it had no socket before SIGTERM"),
                Some(socket) if is_socket(&socket) => {
                    verdicts.judge(
                        Rule::RemovesSocket,
                        Err(Violation(format!("{} is still there", socket.display()))),
                    );
                }
                Some(_) => verdicts.judge(Rule::RemovesSocket, Ok("it is gone after SIGTERM".to_owned())),
            }
        }
    }
}

fn is_socket(path: &Path) -> bool {
    SocketFile::pin(path).is_ok()
}

fn expectations(config: &Config, subjects: &[Subject]) -> Judgement {
    for (resource, wanted) in &config.expected {
        let plugins = subjects.iter().filter(|subject| subject.arrival.identity.name == *resource);
        match plugins.filter_map(|subject| subject.lists.healthy.as_ref()).next_back().map(Vec::len) {
            None => return Err(Violation(format!("no plugin lists {resource}"))),
            Some(count) if count != *wanted => {
                return Err(Violation(format!("{resource} has {count} healthy devices, not {wanted}")));
            }
            Some(_) => {}
        }
    }
    Ok(listed(config.expected.iter().map(|(resource, count)| format!("{resource} has {count}"))))
}

fn roughly(time: Duration) -> String {
    format!("{:.1}s", time.as_secs_f64())
}
