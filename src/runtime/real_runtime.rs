//! Chooses between runc and crun, and runs it. A container stays with the one that made it, whatever is installed later.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, io};

use anyhow::{Context, Error, Result, anyhow};

use super::call::Call;
use super::programs::find_program;

/// An operator makes this link to choose the runtime of new containers.
const CHOICE: &str = "/etc/nodeplug/oci-runtime";

#[derive(Clone, Copy, PartialEq)]
struct Runtime {
    name: &'static str,
    /// The file that it keeps for each of its containers.
    state_file: &'static str,
}

const RUNC: Runtime = Runtime { name: "runc", state_file: "state.json" };
const CRUN: Runtime = Runtime { name: "crun", state_file: "status" };

/// The path of runc, of crun, or of the runtime that an operator has chosen.
pub struct RealRuntime(PathBuf);

impl RealRuntime {
    pub fn find(call: &Call) -> Result<Self> {
        find(call).map(Self)
    }

    /// Replaces this process, so it returns only if it fails.
    pub fn become_it(&self, call: &Call) -> Error {
        self.failure(Command::new(&self.0).args(call.arguments).exec())
    }

    pub fn run(&self, call: &Call) -> Result<ExitStatus> {
        Command::new(&self.0).args(call.arguments).status().map_err(|cause| self.failure(cause))
    }

    /// Kills and removes a container that was just created. Docker does not do that after a `create` has failed.
    pub fn delete(&self, call: &Call, id: &str) {
        // If this fails too, the container is still not started.
        let _ = Command::new(&self.0).args(call.global_flags).args(["delete", "--force", id]).output();
    }

    fn failure(&self, cause: io::Error) -> Error {
        anyhow!("cannot run {}: {cause}; install it again", self.0.display())
    }
}

fn find(call: &Call) -> Result<PathBuf> {
    let maker = [RUNC, CRUN].into_iter().find(|runtime| call.bundle.is_none() && runtime.has_container(call));
    let [first, second] = match maker.unwrap_or_else(|| usual_runtime(call)) {
        CRUN => [CRUN, RUNC],
        _ => [RUNC, CRUN],
    };
    // The link may have been made or changed since the container was.
    let chosen =
        Path::new(CHOICE).canonicalize().ok().filter(|program| maker.is_none() || !second.is_at(program));
    let found = chosen.or_else(|| find_program(first.name)).or_else(|| find_program(second.name));
    found.with_context(|| {
        format!("found neither runc nor crun; install one, or make {CHOICE} a link to another runtime")
    })
}

/// What the engine would run by default. For Podman that is crun, on a machine with cgroup v2 alone.
fn usual_runtime(call: &Call) -> Runtime {
    let is_podman = call.bundle.is_some_and(|bundle| bundle.ends_with("userdata"));
    if is_podman && Path::new("/sys/fs/cgroup/cgroup.controllers").exists() { CRUN } else { RUNC }
}

impl Runtime {
    fn has_container(self, call: &Call) -> bool {
        let usual = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).into_iter().chain(["/run".into()]);
        let roots: Vec<_> = match call.root {
            Some(root) => vec![root.to_owned()],
            None => usual.map(|dir| dir.join(self.name)).collect(),
        };
        roots.iter().any(|root| call.operands.iter().any(|id| root.join(id).join(self.state_file).exists()))
    }

    fn is_at(self, program: &Path) -> bool {
        program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(self.name.as_bytes()))
    }
}
