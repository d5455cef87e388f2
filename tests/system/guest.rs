//! A scratch root file system that holds the packages, and can be booted with systemd as PID 1.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::*;

/// `packaging/dev test-system` puts `root.tar` and two revisions of each package here.
pub const INPUTS: &str = env!("CARGO_TARGET_TMPDIR");
pub const FLAGS: &str = "/etc/nodeplug/nodeplug.flags";
/// systemd-nspawn leaves a reboot to its caller.
const REBOOTED: i32 = 133;

/// Containers that stay in their caller's cgroup would share one.
static TURN: Mutex<()> = Mutex::new(());

pub struct Guest {
    /// systemd-nspawn, and the guest's systemd.
    booted: Option<(Process, Pid)>,
    runs_podman: bool,
    dir: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Guest {
    pub fn unbooted() -> Self {
        let (_turn, dir) =
            (TURN.lock().unwrap_or_else(PoisonError::into_inner), tempfile::tempdir().unwrap());
        let unpack = r#"mkdir root && tar -xpf "$0/root.tar" -C root && cp -r "$0/packages" root/srv"#;
        Run::of(Command::new("sh").args(["-c", unpack, INPUTS]).current_dir(&dir)).succeeds();
        let guest = Self { booted: None, runs_podman: false, dir, _turn };
        // Only its promtool is wanted.
        guest.run("systemctl disable prometheus");
        guest
    }

    pub fn booted() -> Self {
        let mut guest = Self::unbooted();
        guest.boot();
        guest
    }

    pub fn for_podman() -> Self {
        let mut guest = Self::unbooted();
        guest.runs_podman = true;
        guest.boot();
        guest
    }

    fn nspawn(&self) -> Command {
        let mut nspawn = Command::new("systemd-nspawn");
        nspawn.args(["--quiet", "--register=no", "--keep-unit", "--private-network", "--console=pipe"]);
        // The daemon confines jobs with this call, which a container lacks by default.
        nspawn.arg("--system-call-filter=bpf");
        if self.runs_podman {
            // Podman makes cgroups, keyrings and networks. With cgroup v2 alone, the guest has a tree of its own.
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
            Some((_, init)) => command("nsenter", &["--all", "--target", &init.as_raw_nonzero().to_string()]),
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
    }
}
