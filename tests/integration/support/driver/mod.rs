//! A CSI driver that rejects, and records, every call that comes out of order.

mod rules;
mod snapshots;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nodeplug::rpc::{Code, Method, Server, Service, Status, decode};
use nodeplug::threads::Pool;
use protobuf::Message;

use super::{Host, eventually, until};

#[derive(Clone, Debug)]
pub struct Traits {
    /// Otherwise it only says so. Mounting needs root.
    pub mounts: bool,
    /// Capabilities, by the specification's numbers.
    pub node: Vec<i32>,
    pub controller: Vec<i32>,
    pub expansion: i32,
    pub max_volumes: i64,
    pub room: i64,
    /// As a thin pool has it.
    pub largest_volume: Option<i64>,
    /// It gives each volume a topology even if it does not announce this.
    pub has_topology: bool,
    /// How long a disk takes to appear after it is attached. Until then, staging it gives NOT_FOUND.
    pub disk_delay: Duration,
    /// The controller listens here, and not on the node's socket.
    pub controller_socket: Option<PathBuf>,
    /// How often it says of a new snapshot that it is not ready yet.
    pub unready_answers: usize,
    /// It makes empty volumes, whatever they are to be filled from.
    pub ignores_sources: bool,
}

impl Default for Traits {
    /// It attaches, stages, expands online, measures, takes snapshots and clones. 99 is a capability of the future.
    fn default() -> Self {
        let (node, controller) = (vec![1, 2, 3, 5, 99], vec![1, 2, 4, 5, 7, 9, 13, 99]);
        Self {
            mounts: false,
            node,
            controller,
            expansion: 1,
            max_volumes: 0,
            room: i64::MAX,
            largest_volume: None,
            has_topology: true,
            disk_delay: Duration::ZERO,
            controller_socket: None,
            unready_answers: 0,
            ignores_sources: false,
        }
    }
}

/// Whether the call has had its effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Before,
    After,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Fail(Code),
    /// It fails this many times, and then works.
    FailTimes(usize, Code),
    /// It fails with these very words.
    Say(&'static str),
    Hang,
}

#[derive(Clone, Debug, Default)]
pub struct Volume {
    pub bytes: i64,
    pub node_bytes: i64,
    pub is_attached: bool,
    pub attached_at: Option<Instant>,
    pub staged: Option<PathBuf>,
    pub published: HashSet<PathBuf>,
}

#[derive(Default)]
struct State {
    traits: Traits,
    storage: PathBuf,
    volumes: BTreeMap<String, Volume>,
    snapshots: BTreeMap<String, snapshots::Taken>,
    calls: Vec<(&'static str, Vec<u8>)>,
    faults: HashMap<&'static str, (Moment, Fault)>,
    faults_met: usize,
    in_flight: HashSet<String>,
    /// How many calls came while another was under way for their volume.
    overlaps: usize,
    violations: Vec<String>,
    /// A call that hangs dies with its life.
    life: u32,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<State>>);

pub struct Driver {
    shared: Shared,
    socket: PathBuf,
    servers: Vec<Server>,
}

impl Host {
    /// Returns once the driver serves.
    pub fn plug_driver(&self, traits: Traits) -> Driver {
        let state = State { traits, storage: self.scratch("storage"), ..State::default() };
        let mut driver =
            Driver { shared: Shared(Arc::new(state.into())), socket: self.registry("csi"), servers: vec![] };
        driver.start();
        self.serves(&driver.socket);
        driver
    }
}

impl Driver {
    pub fn start(&mut self) {
        let separate = self.shared.lock().traits.controller_socket.clone();
        let service = || self.shared.identity(Service::new(&Pool::new("driver", 64)));
        let node = self.shared.node(service());
        self.servers = match separate {
            Some(socket) => {
                vec![self.shared.controller(service()).serve(&socket, 0o700), node.serve(&self.socket, 0o700)]
            }
            None => vec![self.shared.controller(node).serve(&self.socket, 0o700)],
        }
        .into_iter()
        .map(Result::unwrap)
        .collect();
    }

    /// Its volumes and mounts stay.
    pub fn kill(&mut self) {
        self.servers.clear();
        self.shared.lock().life += 1;
        self.mend();
    }

    /// For a controller that has its own socket.
    pub fn restart_controller(&mut self) {
        let socket = self.servers.remove(0).file().path().to_owned();
        let service = self.shared.controller(self.shared.identity(Service::new(&Pool::new("driver", 64))));
        self.servers.insert(0, service.serve(&socket, 0o700).unwrap());
    }

    pub fn upset(&self, method: &'static str, moment: Moment, fault: Fault) {
        let mut state = self.shared.lock();
        state.faults.insert(method, (moment, fault));
        state.faults_met = 0;
    }

    pub fn mend(&self) {
        self.shared.lock().faults.clear();
    }

    #[track_caller]
    pub fn await_faults(&self, count: usize) {
        eventually(|| self.shared.lock().faults_met, |met| *met >= count);
    }

    pub fn overlaps(&self) -> usize {
        self.shared.lock().overlaps
    }

    /// Makes or grows one, as a cluster's sidecars would have it done.
    #[allow(dead_code, reason = "only the system tests have a cluster")]
    pub fn set_volume(&self, handle: &str, bytes: i64) {
        let mut state = self.shared.lock();
        fs::create_dir_all(state.storage.join(handle)).unwrap();
        state.volumes.entry(handle.to_owned()).or_default().bytes = bytes;
    }

    pub fn volumes(&self) -> Vec<Volume> {
        self.shared.lock().volumes.values().cloned().collect()
    }

    pub fn snapshots(&self) -> usize {
        self.shared.lock().snapshots.len()
    }

    /// Where the volume of this pv keeps its files.
    pub fn storage(&self, volume: &serde_json::Value) -> PathBuf {
        self.shared.lock().storage.join(volume["spec"]["csi"]["volumeHandle"].as_str().unwrap())
    }

    pub fn requests<Q: Message, R>(&self, method: &Method<Q, R>) -> Vec<Q> {
        let calls = self.shared.lock().calls.clone();
        calls
            .iter()
            .filter(|(name, _)| *name == method.name())
            .map(|(_, bytes)| decode(bytes).unwrap())
            .collect()
    }

    /// Takes the calls about volumes so far, such as `NodeStage NodePublish`.
    pub fn calls(&self) -> String {
        let calls = std::mem::take(&mut self.shared.lock().calls);
        calls.iter().filter_map(|(name, _)| name.strip_suffix("Volume")).collect::<Vec<_>>().join(" ")
    }

    /// Waits until no call is under way, and no volume is attached, staged or published.
    #[track_caller]
    pub fn await_idle(&self) {
        let is_idle = |it: &Volume| !it.is_attached && it.staged.is_none() && it.published.is_empty();
        until(|| self.shared.lock().in_flight.is_empty());
        eventually(|| self.volumes(), |volumes| volumes.iter().all(is_idle));
    }

    /// Takes every mount away, as a reboot does, and keeps its records.
    pub fn lose_mounts(&self) {
        for volume in self.volumes() {
            volume.published.iter().chain(&volume.staged).for_each(|path| rules::unmount(path));
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.kill();
        self.lose_mounts();
        let violations = self.shared.lock().violations.clone();
        assert!(
            violations.is_empty() || std::thread::panicking(),
            "calls were out of order: {violations:#?}"
        );
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// `volume` gives the volume that a request is about, or nothing.
    fn add<Q: Message, R: Message>(
        &self,
        service: Service,
        method: &Method<Q, R>,
        volume: fn(&Q) -> &str,
        answer: fn(&mut State, &Q) -> Result<R, String>,
    ) -> Service {
        let (shared, name) = (self.clone(), method.name());
        service.unary(method, move |request| {
            let (volume, mut state) = (volume(&request).to_owned(), shared.lock());
            state.calls.push((name, request.write_to_bytes().unwrap()));
            if !volume.is_empty() && !state.in_flight.insert(volume.clone()) {
                state.overlaps += 1;
                return Err(Status::new(Code::ABORTED, "an operation is under way"));
            }
            drop(state);
            let ready =
                shared.find_disk(name, &volume).and_then(|()| shared.meet(name, Moment::Before, &request));
            let reply = ready.and_then(|()| {
                let mut state = shared.lock();
                answer(&mut state, &request).map_err(|violation| {
                    state.violations.push(format!("{name} of {volume}: {violation}"));
                    Status::new(Code::FAILED_PRECONDITION, violation)
                })
            });
            let reply = reply.and_then(|reply| shared.meet(name, Moment::After, &request).map(|()| reply));
            shared.lock().in_flight.remove(&volume);
            reply
        })
    }

    fn find_disk(&self, method: &str, volume: &str) -> Result<(), Status> {
        let state = self.lock();
        let attached_at = state.volumes.get(volume).and_then(|volume| volume.attached_at);
        let is_late = attached_at.is_some_and(|at| at.elapsed() < state.traits.disk_delay);
        match method {
            "NodeStageVolume" if is_late => Err(Status::new(Code::NOT_FOUND, "there is no such device")),
            _ => Ok(()),
        }
    }

    /// A failure repeats the request, with its secrets, as careless drivers do.
    fn meet(&self, method: &str, moment: Moment, request: &impl Message) -> Result<(), Status> {
        let fault =
            || self.lock().faults.get(method).filter(|(when, _)| *when == moment).map(|(_, fault)| *fault);
        let life = self.lock().life;
        let Some(met) = fault() else { return Ok(()) };
        self.lock().faults_met += 1;
        if let Fault::FailTimes(times, code) = met {
            return if self.lock().faults_met > times { Ok(()) } else { Err(Status::new(code, "not yet")) };
        }
        if let Fault::Say(words) = met {
            return Err(Status::new(Code::PERMISSION_DENIED, words));
        }
        if let Fault::Fail(code) = met {
            let request = String::from_utf8_lossy(&request.write_to_bytes().unwrap()).into_owned();
            let secrets = request.split_once("password").map_or("", |(_, rest)| rest);
            let echo: String = secrets.chars().filter(char::is_ascii_alphanumeric).take(2000).collect();
            return Err(Status::new(code, format!("out of order, with the password {echo}")));
        }
        until(|| fault() != Some(Fault::Hang));
        if self.lock().life == life { Ok(()) } else { Err(Status::new(Code::UNAVAILABLE, "killed")) }
    }
}

/// The mount points at or below `dir`.
pub fn mounts_under(dir: &Path) -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let points = table.lines().map(|line| line.split(' ').nth(4).unwrap().replace("\\040", " "));
    points.filter(|point| Path::new(point).starts_with(dir)).collect()
}
