//! A scratch root file system that holds the packages, and can be booted with systemd as PID 1.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::support::*;

/// `packaging/dev test-system` puts the root file systems and two revisions of each package here.
pub const INPUTS: &str = env!("CARGO_TARGET_TMPDIR");
pub const FLAGS: &str = "/etc/nodeplug/nodeplug.flags";
/// A guest has no cgroup controllers, and may not raise the limits that crun sets.
pub const PODMAN_SETTINGS: &str = "[containers]\npids_limit = 0\n[engine]\nruntime = \"runc\"\n";
/// systemd-nspawn leaves a reboot to its caller.
const REBOOTED: i32 = 133;

/// The hierarchies in which systemd-nspawn makes cgroups, for a machine with cgroup v2 alone and for a hybrid one.
const HIERARCHIES: [&str; 3] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd"];

pub struct Guest {
    /// systemd-nspawn, and the guest's systemd.
    booted: Option<(Process, Pid)>,
    runs_containers: bool,
    dir: TempDir,
}

impl Guest {
    pub fn unbooted() -> Self {
        let guest = Self::unpack("root.tar");
        // Only its promtool is wanted.
        guest.run("systemctl disable prometheus");
        guest
    }

    fn unpack(archive: &str) -> Self {
        let dir = tempfile::Builder::new().prefix("nodeplug-guest-").tempdir().unwrap();
        let unpack = r#"mkdir root && tar -xpf "$0/$1" -C root && cp -r "$0/packages" root/srv"#;
        Run::of(Command::new("sh").args(["-c", unpack, INPUTS, archive]).current_dir(&dir)).succeeds();
        Self { booted: None, runs_containers: false, dir }
    }

    pub fn booted() -> Self {
        let mut guest = Self::unbooted();
        guest.boot();
        guest
    }

    pub fn for_podman() -> Self {
        let mut guest = Self::unbooted();
        guest.runs_containers = true;
        guest.boot();
        guest
    }

    /// It is a Debian 13, whose Docker and podman-compose can pass annotations on. Docker is not started.
    pub fn for_engines() -> Self {
        let mut guest = Self::unpack("engines.tar");
        guest.run("systemctl disable docker.service docker.socket containerd.service");
        guest.runs_containers = true;
        guest.boot();
        guest
    }

    fn name(&self) -> &str {
        self.dir.path().file_name().unwrap().to_str().unwrap()
    }

    /// Each guest has cgroups of its own, so that several can run at once.
    fn cgroups(&self) -> Vec<PathBuf> {
        let mounted =
            HIERARCHIES.map(Path::new).into_iter().filter(|root| root.join("cgroup.procs").exists());
        mounted.map(|root| root.join(self.name())).collect()
    }

    /// A cgroup that has been used cannot take a process again while it has controllers for its children.
    fn remove_cgroups(&self) {
        let below = self.cgroups().into_iter().flat_map(|cgroup| WalkDir::new(cgroup).contents_first(true));
        for cgroup in below.flatten().filter(|entry| entry.file_type().is_dir()) {
            let _ = fs::remove_dir(cgroup.path());
        }
    }

    fn nspawn(&self) -> Command {
        self.remove_cgroups();
        let mut nspawn = command_in_cgroups(&self.cgroups(), "systemd-nspawn");
        nspawn.args(["--hostname=guest", "--machine", self.name()]);
        nspawn.args(["--quiet", "--register=no", "--keep-unit", "--private-network", "--console=pipe"]);
        // The daemon confines jobs with this call, which a container lacks by default.
        nspawn.arg("--system-call-filter=bpf");
        if self.runs_containers {
            // An engine makes cgroups, keyrings and networks. With cgroup v2 alone, the guest has a tree of its own.
            nspawn.args(["--capability=all", "--system-call-filter=@keyring"]);
            nspawn
                .env("SYSTEMD_NSPAWN_UNIFIED_HIERARCHY", "1")
                .env("SYSTEMD_NSPAWN_API_VFS_WRITABLE", "network");
        }
        nspawn.arg("--directory").arg(self.dir.path().join("root")).stdin(Stdio::null());
        nspawn
    }

    fn boot(&mut self) {
        let nspawn = Process::spawn(self.nspawn().arg("--boot"), self.dir.path());
        let find_init = || {
            let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", nspawn.pid())).ok()?;
            let is_init =
                |pid: &&str| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"systemd\n");
            Pid::from_raw(children.split_whitespace().find(is_init)?.parse().ok()?)
        };
        let init = eventually(find_init, Option::is_some).unwrap();
        self.booted = Some((nspawn, init));
        // "degraded" too: a unit of the distribution's own may fail in a container.
        self.awaits("systemctl is-system-running | grep -Ex 'running|degraded'");
    }

    pub fn reboot(&mut self) {
        // Its shell may be killed before it can report.
        self.attempt("systemctl reboot");
        assert_eq!(self.booted.take().unwrap().0.exit_code(), Some(REBOOTED));
        self.boot();
    }

    pub fn cut_power_and_boot(&mut self) {
        self.cut_power();
        self.boot();
    }

    fn cut_power(&mut self) {
        if let Some((mut nspawn, init)) = self.booted.take() {
            let _ = kill_process(init, Signal::KILL);
            nspawn.exit_code();
        }
    }

    /// Runs a bash script as root.
    pub fn attempt(&self, script: &str) -> Run {
        let mut command = match &self.booted {
            Some((_, init)) => {
                let mut nsenter = command_in_cgroups(cgroup_for_shells(*init).as_slice(), "nsenter");
                nsenter.args(["--all", "--target", &init.as_raw_nonzero().to_string()]);
                nsenter
            }
            None => self.nspawn(),
        };
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", "/root")
            .env("LANG", "C.UTF-8");
        Run::of(command.args(["bash", "-ec", script]))
    }

    /// Returns what it printed, trimmed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.attempt(script).succeeds().trim().to_owned()
    }

    #[track_caller]
    pub fn awaits(&self, script: &str) {
        eventually(|| self.attempt(script), |run| run.code == Some(0));
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.new_file(path), text).unwrap();
    }

    pub fn copy(&self, from: &Path, path: &str) {
        fs::copy(from, self.new_file(path)).unwrap();
    }

    /// Returns where the guest's path is on this machine, and creates its directory.
    fn new_file(&self, path: &str) -> PathBuf {
        let file = self.dir.path().join("root").join(Path::new(path).strip_prefix("/").unwrap());
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        file
    }

    pub fn has(&self, path: &str) -> bool {
        self.attempt(&format!("stat {path}")).code == Some(0)
    }

    pub fn property(&self, unit: &str, name: &str) -> String {
        self.run(&format!("systemctl show --value -p {name} {unit}"))
    }

    /// Offers `/dev/null` four times, as `example.com/null`, now and at each boot.
    pub fn share_null(&self) {
        self.write(
            "/etc/nodeplug/share/null.flags",
            "--resource=example.com/null\n--path=/dev/null\n--count=4\n",
        );
        self.run("systemctl enable --now nodeplug-share@null");
        self.awaits("nodeplug get devices example.com/null");
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() && self.booted.is_some() {
            eprintln!("--- the guest's journal:\n{}", self.attempt("journalctl -n 80").stdout);
        }
        self.cut_power();
        self.remove_cgroups();
        // systemd-nspawn leaves this behind where /run is on a disk.
        let _ = fs::remove_dir(Path::new("/run/systemd/nspawn/propagate").join(self.name()));
    }
}

/// The command creates the cgroups, and moves itself into them.
fn command_in_cgroups(cgroups: &[PathBuf], program: &str) -> Command {
    let enter = r#"while [ "$1" != -- ]; do mkdir -p "$1" && echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@""#;
    let mut command = Command::new("sh");
    command.args(["-c", enter, "sh"]).args(cgroups).args(["--", program]);
    command
}

/// nsenter leaves a shell outside the guest's cgroups, where the guest's daemon cannot confine its jobs. This is a
/// cgroup beside that of the guest's systemd, or `None` if that has ended.
fn cgroup_for_shells(init: Pid) -> Option<PathBuf> {
    let hierarchy =
        HIERARCHIES.map(Path::new).into_iter().find(|root| root.join("cgroup.controllers").exists())?;
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", init.as_raw_nonzero())).ok()?;
    let of_init = cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(hierarchy.join(of_init.trim_end_matches("/init.scope")).join("shells"))
}
